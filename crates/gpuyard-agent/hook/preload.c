// Puts the hook back in front of PYTHONPATH for a Python whose script has set that variable, or unset it. In a job with
// a snapshot, it also leads shells and Pythons to the scripts there.
//
// Nothing else reaches every Python, a venv's too, without writing into its environment. Each program of a job loads
// this through LD_PRELOAD. It replaces none of their functions, and does its work once, before `main`.

#define _GNU_SOURCE
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// Only Python 3.9 and later have the first, and only glibc the second.
extern void Py_GenericAlias(void) __attribute__((weak));
extern const char *gnu_get_libc_version(void) __attribute__((weak));

static const char OWN_NAME[] = "/libgpuyard-hook.so";

// What these start may be unable to read this file, and the loader would then complain on its standard error.
static const char *const GATEWAYS[] = {
    "apptainer", "bwrap", "ch-run", "chroot", "firejail", "flatpak", "gpuyard", "nsenter", "podman", "proot",
    "runuser", "salloc", "sbatch", "setpriv", "shifter", "singularity", "snap", "srun", "su",
};

static const char *const SHELLS[] = {"bash", "dash", "ksh", "sh", "zsh"};
// Their options aren't known, so any argument may be the script until one has been found.
static const char *const OTHER_INTERPRETERS[] = {"julia", "node", "perl"};
// An argument with one of these endings is code or configuration, even if it isn't the script.
static const char *const ENDINGS[] = {".cfg", ".gin", ".ini", ".json", ".py", ".sh", ".toml", ".yaml", ".yml"};

#define IS_AMONG(word, list) is_among(word, list, sizeof list / sizeof *list)

// AddressSanitizer would otherwise refuse to start behind any preloaded library.
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

static bool is_among(const char *word, const char *const *list, size_t length) {
    for (size_t index = 0; word && index < length; index++) {
        if (strcmp(word, list[index]) == 0) return true;
    }
    return false;
}

static bool is_below(const char *path, const char *folder) {
    return strncmp(path, folder, strlen(folder)) == 0 && path[strlen(folder)] == '/';
}

// Changes `*word` if the path from `start` on names a file of the snapshot. The real one may be gone by now.
static void redirect(char **word, const char *start, const char *root, const char *copy) {
    char here[PATH_MAX], place[2 * PATH_MAX], copied[3 * PATH_MAX], found[PATH_MAX];
    if (!realpath(start, place)) {
        if (!getcwd(here, sizeof here)) return;
        snprintf(place, sizeof place, "%s/%s", *start == '/' ? "" : here, start + (*start == '/'));
    }
    if (!is_below(place, root) || is_below(place, copy)) return;
    snprintf(copied, sizeof copied, "%s%s", copy, place + strlen(root));
    char *changed;
    // What git ignores is a link that leads out of the copy.
    if (!realpath(copied, found) || !is_below(found, copy)) return;
    if (asprintf(&changed, "%.*s%s", (int)(start - *word), *word, found) >= 0) *word = changed;
}

// `main` is given the same array.
static void lead_to_snapshot(int argc, char **argv, bool has_known_options) {
    const char *root = getenv("GPUYARD_SNAPSHOT_ROOT"), *given = getenv("GPUYARD_SNAPSHOT_COPY");
    char copy[PATH_MAX];
    if (!root || !given || !realpath(given, copy)) return;
    bool awaits_script = true;
    for (int index = 1; index < argc; index++) {
        const char *word = argv[index], *value = strchr(word, '=');
        if (awaits_script && !has_known_options) {
            struct stat found;
            if (*word != '-') redirect(&argv[index], word, root, copy);
            awaits_script = stat(argv[index], &found) != 0 || !S_ISREG(found.st_mode);
        } else if (awaits_script && (*word == '-' || *word == '+')) {
            const char *last = word + strlen(word) - 1;
            if (word[1] != '-' && strpbrk(word, Py_GenericAlias ? "cm" : "c")) awaits_script = false;
            if (word[1] != '-' && strchr(Py_GenericAlias ? "WX" : "oO", *last)) index++;
        } else if (awaits_script) {
            redirect(&argv[index], word, root, copy);
            awaits_script = false;
        } else if (IS_AMONG(strrchr(word, '.'), ENDINGS)) {
            redirect(&argv[index], value ? value + 1 : word, root, copy);
        }
    }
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
    const char *program = basename(argv[0]);
    bool is_known = Py_GenericAlias || IS_AMONG(program, SHELLS);
    if (is_known || IS_AMONG(program, OTHER_INTERPRETERS)) lead_to_snapshot(argc, argv, is_known);
    bool is_leaving = IS_AMONG(program, GATEWAYS);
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
