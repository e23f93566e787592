// Runs under qemu-user, and calls the kernels on memory that it shares with emulator.py.
// usage: emulator LIBRARY FILE ADDRESS BYTES. Each line of input is a function and its argument.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW), *wanted = (void *)atol(arguments[3]);
    const int file = open(arguments[2], O_RDWR);
    if (!library) return fputs(dlerror(), stderr), 1;
    if (mmap(wanted, atol(arguments[4]), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != wanted)
        return fputs("the shared memory is not at its address\n", stderr), 1;
    char name[64];
    for (long argument; scanf("%63s %ld", name, &argument) == 2; fflush(stdout))
        printf("%d\n", ((int (*)(long))dlsym(library, name))(argument));
}
