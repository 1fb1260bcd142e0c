// Puts the hook back in front of PYTHONPATH for a Python whose script has set that variable, or unset it.
//
// Nothing else reaches every Python, a venv's too, without writing into its environment. Each program of a job loads
// this through LD_PRELOAD. It replaces none of their functions, and does its work once, before `main`.

#define _GNU_SOURCE
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Only Python 3.9 and later have the first, and only glibc the second.
extern void Py_GenericAlias(void) __attribute__((weak));
extern const char *gnu_get_libc_version(void) __attribute__((weak));

static const char OWN_NAME[] = "/libgpuyard-hook.so";

// What these start may be unable to read this file, and the loader would then complain on its standard error.
static const char *const GATEWAYS[] = {
    "apptainer", "bwrap", "ch-run", "chroot", "firejail", "flatpak", "gpuyard", "nsenter", "podman", "proot",
    "runuser", "salloc", "sbatch", "setpriv", "shifter", "singularity", "snap", "srun", "su",
};

// AddressSanitizer would otherwise refuse to start behind any preloaded library.
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

static bool is_gateway(const char *program) {
    const char *slash = strrchr(program, '/');
    for (size_t index = 0; index < sizeof GATEWAYS / sizeof *GATEWAYS; index++) {
        if (strcmp(slash ? slash + 1 : program, GATEWAYS[index]) == 0) return true;
    }
    return false;
}

// Whether Python has been given -E, -I or -S, under which nothing would take our entry out again.
static bool is_isolated(int argc, char **argv) {
    for (int index = 1; index < argc && argv[index][0] == '-'; index++) {
        const char *letters = argv[index] + 1;
        if (*letters == '\0' || *letters == '-') return false;
        const char *found = strpbrk(letters, "EIScmWX");
        if (!found) continue;
        if (*found != 'W' && *found != 'X') return *found != 'c' && *found != 'm';
        if (found[1] == '\0') index++;
    }
    return false;
}

// Takes the text from `start` to `end` out of LD_PRELOAD, with one of its separators.
static void withdraw(const char *list, const char *start, const char *end) {
    if (start > list) {
        start--;
    } else if (*end != '\0') {
        end++;
    }
    char *rest;
    if (asprintf(&rest, "%.*s%s", (int)(start - list), list, end) < 0) return;
    if (*rest == '\0') {
        unsetenv("LD_PRELOAD");
    } else {
        setenv("LD_PRELOAD", rest, 1);
    }
    free(rest);
}

// A slash ends the entry, by which sitecustomize.py knows to take it out again. Two stand for an empty variable.
static void put_first(const char *folder, int length) {
    const char *theirs = getenv("PYTHONPATH");
    if (theirs && strncmp(theirs, folder, length) == 0 && (theirs[length] == ':' || theirs[length] == '\0')) return;
    const char *joint = !theirs ? "/" : *theirs == '\0' ? "//" : "/:";
    char *path;
    if (asprintf(&path, "%.*s%s%s", length, folder, joint, theirs ? theirs : "") < 0) return;
    setenv("PYTHONPATH", path, 1);
    free(path);
}

__attribute__((constructor)) static void start(int argc, char **argv) {
    // Other C libraries give a constructor no arguments.
    if (!gnu_get_libc_version || argc < 1) return;
    bool is_leaving = is_gateway(argv[0]);
    if (!is_leaving && !Py_GenericAlias) return;

    const char *list = getenv("LD_PRELOAD");
    const char *name = list ? strstr(list, OWN_NAME) : NULL;
    if (!name) return;
    const char *folder = name;
    while (folder > list && folder[-1] != ':' && folder[-1] != ' ') folder--;

    const char *wanted = getenv("GPUYARD_HOOK");
    if (is_leaving) {
        withdraw(list, folder, name + strlen(OWN_NAME));
    } else if (!is_isolated(argc, argv) && !(wanted && strcmp(wanted, "0") == 0)) {
        put_first(folder, (int)(name - folder));
    }
}
