// Loads the guard into each process of a pod, through /etc/ld.so.preload.
//
// A preloaded library that can't be linked stops every program, as the guard would in an image with an older C library.
// This one needs nothing, and a guard that fails to load here is simply left out.

extern void *dlopen(const char *, int) __attribute__((weak));
extern char *dlerror(void) __attribute__((weak));
extern char *getenv(const char *) __attribute__((weak));
extern int glob(const char *, int, void *, void *) __attribute__((weak));

enum { LAZY = 1 };

__attribute__((constructor)) static void load_guard(void) {
    if (!dlopen || !dlerror || !getenv || !glob) return;
    const char *limit = getenv("GPUYARD_MEM_LIMIT");
    if (limit && limit[0] == '0' && !limit[1]) return;
    // NVIDIA's toolkit writes this for an image that must use its own, newer libcuda. The guard would lead to the host's.
    static void *found[32];
    if (glob("/etc/ld.so.conf.d/00-compat-*.conf", 0, 0, found) == 0) return;
    // Whatever asks for the driver later finds the guard under its name.
    if (!dlopen("/opt/gpuyard/guard/libcuda.so.1", LAZY)) dlerror();
}
