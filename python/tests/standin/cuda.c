/* A CUDA driver with one GPU, whose memory is host memory. It allocates and exports, and cannot copy. */

#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, RDMA_WITH_VMM_SUPPORTED = 110 };
enum { MEMORY_TYPE = 2, BUFFER_ID = 7, DEVICE_ORDINAL = 9, RANGE_START = 11, RANGE_SIZE = 12 };

struct properties {
    int type, handle_types, location[2];
    void *win32;
    unsigned char compression, gpu_direct_rdma_capable;
};

static struct allocation { uintptr_t start; size_t len; int for_nics; } allocations[16];
static int count, latest_is_for_nics;

static struct allocation *find(uintptr_t address) {
    for (int i = 0; i < count; i++)
        if (address - allocations[i].start < allocations[i].len) return &allocations[i];
    return NULL;
}

/* For the stand-in libibverbs. */
int standin_kind_of(void *address) {
    struct allocation *found = find((uintptr_t)address);
    return !found ? 0 : found->for_nics ? 1 : 2;
}

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxPopCurrent_v2) SUCCEEDS(cuThreadExchangeStreamCaptureMode) SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuModuleGetFunction) SUCCEEDS(cuMemRelease) SUCCEEDS(cuMemImportFromShareableHandle) SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuMemUnmap) SUCCEEDS(cuMemAddressFree) SUCCEEDS(cuEventCreate) SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuCtxSynchronize) SUCCEEDS(cuCtxGetStreamPriorityRange) SUCCEEDS(cuMemHostAlloc)
SUCCEEDS(cuStreamCreateWithPriority)

int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuDeviceGetCount(int *gpus) { return *gpus = 1, 0; }
int cuDeviceGetName(char *into, int size, int device) { return strcpy(into, "stand-in"), 0; }
int cuDeviceGetPCIBusId(char *into, int size, int device) { return strcpy(into, "0000:1B:00.0"), 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute != RDMA_WITH_VMM_SUPPORTED || !getenv("STANDIN_NO_GPUDIRECT");
    return 0;
}

int cuMemCreate(uint64_t *handle, size_t len, struct properties *properties, uint64_t flags) {
    latest_is_for_nics = properties->gpu_direct_rdma_capable;
    return latest_is_for_nics && getenv("STANDIN_NO_GPUDIRECT") ? INVALID_VALUE : 0;
}

int cuMemExportToShareableHandle(int *file, uint64_t handle, int type, uint64_t flags) {
    return *file = memfd_create("gpu", MFD_CLOEXEC), 0;
}

int cuMemAddressReserve(uintptr_t *start, size_t len, size_t alignment, uintptr_t hint, uint64_t flags) {
    uintptr_t granule = 2 << 20;
    void *mapped = mmap(NULL, len + granule, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *start = ((uintptr_t)mapped + granule - 1) & -granule, 0;
}

int cuMemMap(uintptr_t start, size_t len, size_t offset, uint64_t handle, uint64_t flags) {
    return allocations[count++] = (struct allocation){start, len, latest_is_for_nics}, 0;
}

int cuMemAlloc_v2(uintptr_t *start, size_t len) {
    cuMemAddressReserve(start, len, 0, 0, 0);
    return allocations[count++] = (struct allocation){*start, len, 1}, 0;
}

int cuPointerGetAttributes(unsigned wanted, int *attributes, void **values, uintptr_t address) {
    struct allocation *found = find(address);
    for (unsigned i = 0; found && i < wanted; i++) switch (attributes[i]) {
        case MEMORY_TYPE: *(unsigned *)values[i] = 2; break;
        case DEVICE_ORDINAL: *(int *)values[i] = 0; break;
        case BUFFER_ID: *(uint64_t *)values[i] = found - allocations + 1; break;
        case RANGE_START: *(uintptr_t *)values[i] = found->start; break;
        case RANGE_SIZE: *(size_t *)values[i] = found->len; break;
    }
    return 0;
}

int cuMemGetHandleForAddressRange(int *file, uintptr_t start, size_t len, int type, uint64_t flags) {
    if (standin_kind_of((void *)start) != 1 || (start | len) % sysconf(_SC_PAGESIZE)) return INVALID_VALUE;
    return *file = memfd_create("dma-buf", MFD_CLOEXEC), 0;
}
