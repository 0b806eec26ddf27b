/* Launches with no lookup. With PLUGIN it is a library that the program loads once CUDA has started. */
#include <assert.h>
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int cuStreamSynchronize(void *), cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuLaunchKernel(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);

int launch(void) {
    uint64_t nanoseconds = 1000;
    void *params[] = {&nanoseconds};
    return cuLaunchKernel(0, 1, 1, 1, 1, 1, 1, 0, 0, params, 0);
}

#ifndef PLUGIN
int main(int count, char **arguments) {
    void *context;
    assert(count == 2 && !cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    if (!strcmp(arguments[1], "plugin"))
        return ((int (*)(void))dlsym(dlopen("./plugin.so", RTLD_LAZY), "launch"))();
    if (!strcmp(arguments[1], "sleeper"))
        return read(0, &count, 1) != 1 || cuStreamSynchronize(0);
    int status;
    if (!strcmp(arguments[1], "child") && fork())
        return wait(&status) < 0 || status;
    return launch();
}
#endif
