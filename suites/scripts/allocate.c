/* Uses the heap, and then a GPU unless it is built with -DNO_CUDA. Its status is one that no failure gives. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(void) {
    char *text = strdup("heap");
    puts(text);
    free(text);
#ifndef NO_CUDA
    printf("jemalloc %d\n", dlsym(RTLD_DEFAULT, "mallctl") != NULL);
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context = NULL;
    if (!driver) return 1;
    int (*init)(unsigned) = dlsym(driver, "cuInit");
    int (*retain)(void **, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
    int (*set_current)(void *) = dlsym(driver, "cuCtxSetCurrent");
    int (*allocate)(size_t *, size_t) = dlsym(driver, "cuMemAlloc_v2");
    int (*release)(size_t) = dlsym(driver, "cuMemFree_v2");
    size_t address = 0;
    if (init(0) || retain(&context, 0) || set_current(context)) return 2;
    printf("allocated %d\n", allocate(&address, 1 << 30));
    printf("freed %d\n", release(address));
#endif
    return 7;
}
