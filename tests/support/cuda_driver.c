/* Stands in for libcuda. Device memory is a memory file, which other processes open by /proc.
   Like the real one, it needs a current context, and a copy happens only once it is waited for. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, MOST = 64 };
typedef struct { char bytes[64]; } Handle;
static struct { uint64_t address; size_t size; int file; } mapped[MOST];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int contexts, queued;
static __thread struct { void *target, *copy; size_t size; } queue[4096];
int mappings, pins;

#define NEEDS_CONTEXT if (!contexts) return INVALID_CONTEXT

static int find(uint64_t address) {
    for (int i = 0; i < MOST; i++)
        if (mapped[i].address <= address && address < mapped[i].address + mapped[i].size) return i;
    return -1;
}

static int map(uint64_t *address, int file) {
    off_t size = lseek(file, 0, SEEK_END);
    void *memory = mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) return close(file), INVALID_VALUE;
    pthread_mutex_lock(&lock);
    int i = 0;
    while (mapped[i].size) i++;
    mapped[i].address = *address = (uint64_t)memory, mapped[i].size = size, mapped[i].file = file;
    mappings++;
    return pthread_mutex_unlock(&lock);
}

int cuInit(unsigned flags) { return OK; }
int cuGetErrorName(int code, const char **name) { return *name = "CUDA_ERROR_STAND_IN", OK; }
int cuDeviceGet(int *device, int index) { return *device = index, OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &lock, OK; }
int cuCtxPushCurrent_v2(void *context) { return context == &lock ? contexts++, OK : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **context) { NEEDS_CONTEXT; return contexts--, OK; }
int cuMemHostRegister_v2(void *at, size_t size, unsigned flags) { NEEDS_CONTEXT; return pins++, OK; }
int cuMemHostUnregister(void *at) { NEEDS_CONTEXT; return pins--, OK; }

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    NEEDS_CONTEXT;
    int file = memfd_create("stand-in-gpu", MFD_CLOEXEC);
    return ftruncate(file, size) ? OUT_OF_MEMORY : map(address, file);
}

int cuMemFree_v2(uint64_t address) {
    NEEDS_CONTEXT;
    int i = find(address);
    if (i < 0) return INVALID_VALUE;
    munmap((void *)address, mapped[i].size), close(mapped[i].file);
    return mapped[i].size = 0, mappings--, OK;
}

int cuMemGetAddressRange_v2(uint64_t *start, size_t *size, uint64_t address) {
    NEEDS_CONTEXT;
    int i = find(address);
    return i < 0 ? INVALID_VALUE : (*start = mapped[i].address, *size = mapped[i].size, OK);
}

int cuIpcGetMemHandle(Handle *handle, uint64_t address) {
    NEEDS_CONTEXT;
    return snprintf(handle->bytes, 64, "%d %d", getpid(), mapped[find(address)].file), OK;
}

int cuIpcOpenMemHandle_v2(uint64_t *address, Handle handle, unsigned flags) {
    NEEDS_CONTEXT;
    int process, file;
    char path[64];
    handle.bytes[63] = 0;
    if (sscanf(handle.bytes, "%d %d", &process, &file) != 2) return INVALID_VALUE;
    if (process == getpid()) return INVALID_CONTEXT;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", process, file);
    return map(address, open(path, O_RDWR | O_CLOEXEC));
}

int cuIpcCloseMemHandle(uint64_t address) { return cuMemFree_v2(address); }

/* The source is read now, as the stream's order would have it. */
int cuMemcpyAsync(uint64_t target, uint64_t source, size_t size, void *stream) {
    NEEDS_CONTEXT;
    void *copy = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    queue[queued].target = (void *)target, queue[queued].size = size;
    return queue[queued++].copy = memcpy(copy, (void *)source, size), OK;
}

int cuStreamSynchronize(void *stream) {
    NEEDS_CONTEXT;
    for (int i = 0; i < queued; i++)
        memcpy(queue[i].target, queue[i].copy, queue[i].size), munmap(queue[i].copy, queue[i].size + 1);
    return queued = 0, OK;
}
