// GPU memory is simulated as unreadable address space, so it costs the host nothing.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "stub.h"

struct Usage {
  size_t used = 0, peak = 0, limit = CARD_BYTES;
  bool refused = false;
};

static Usage usages[CARD_COUNT];
static std::map<const char*, Allocation> allocations;

const Allocation* allocation_at(const void* pointer) {
  const char* address = static_cast<const char*>(pointer);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const auto& [start, allocation] = *std::prev(after);
  return address < start + allocation.bytes ? &allocation : nullptr;
}

static cudaError_t allocate(void** pointer, size_t bytes, int card) {
  static long serial = 0;
  const int access = card == PINNED ? PROT_READ | PROT_WRITE : PROT_NONE;
  *pointer = mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return fault(cudaErrorMemoryAllocation, "no address space left");
  allocations[static_cast<char*>(*pointer)] = {bytes, card, ++serial};
  return cudaSuccess;
}

extern "C" {

// Past the limit, an allocation is refused once. torch then frees its cached memory, as it would on
// a GPU of that size, so the peak shows what it really needs.
void stub_limit_memory(int card, size_t bytes) { usages[card].limit = bytes; }

size_t stub_take_peak(int card) { return std::exchange(usages[card].peak, usages[card].used); }

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (cudaError_t error = forbid_in_capture("cudaMalloc")) return error;
  const int card = use_card();
  Usage& usage = usages[card];
  const bool may_retry = !usage.refused && !card_is_capturing(card);
  usage.refused = may_retry && usage.used + bytes > usage.limit;
  if (usage.refused) return fail(cudaErrorMemoryAllocation);
  usage.used += bytes;
  usage.peak = std::max(usage.peak, usage.used);
  return allocate(pointer, bytes, card);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  if (cudaError_t error = forbid_in_capture("cudaHostAlloc")) return error;
  use_card();
  return allocate(pointer, bytes, PINNED);
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  if (cudaError_t error = forbid_in_capture("cudaFree")) return error;
  auto entry = allocations.extract(static_cast<char*>(pointer));
  if (!entry) return fault(cudaErrorInvalidValue, "a free of what is not allocated");
  const Allocation& freed = entry.mapped();
  munmap(pointer, freed.bytes);
  if (freed.card != PINNED) {
    usages[freed.card].used -= freed.bytes;
    counts.syncs += !usages[freed.card].refused;  // cudaFree waits for the GPU.
  }
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = CARD_BYTES;
  *free = CARD_BYTES - usages[use_card()].used;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (const Allocation* found = allocation_at(pointer)) {
    attributes->type = found->card == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(found->card, 0);
    attributes->devicePointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

// Whatever the host reads from a GPU is zeros.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  Pointers known;
  for (const void* end : {static_cast<const void*>(to), from}) {
    if (allocation_at(end)) known.push_back(end);
  }
  if (known.size() < 2 && stream_of(stream).capture) {
    return fault(cudaErrorStreamCaptureUnsupported, "a copy of pageable memory in a capture");
  }
  if (kind == cudaMemcpyDeviceToHost) memset(to, 0, bytes);
  return enqueue(stream, known);
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  return as_driver(cudaMalloc(reinterpret_cast<void**>(pointer), bytes));
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const char *target = reinterpret_cast<char*>(to), *source = reinterpret_cast<char*>(from);
  return as_driver(enqueue(stream, {target, target + bytes - 1, source, source + bytes - 1}));
}

// A handle holds only a size, so any process can open it, and every GPU has peer access.
CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr pointer) {
  auto found = allocations.find(reinterpret_cast<char*>(pointer));
  if (found == allocations.end()) {
    return as_driver(fault(cudaErrorInvalidValue, "an export of what is not an allocation"));
  }
  const size_t bytes = found->second.bytes;
  memcpy(handle->reserved + CU_IPC_HANDLE_SIZE - sizeof bytes, &bytes, sizeof bytes);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* pointer, CUipcMemHandle handle, unsigned flags) {
  size_t bytes;
  memcpy(&bytes, handle.reserved + CU_IPC_HANDLE_SIZE - sizeof bytes, sizeof bytes);
  if (!bytes || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) {
    return as_driver(fault(cudaErrorInvalidValue, "an IPC handle or flag that is not valid"));
  }
  return as_driver(allocate(reinterpret_cast<void**>(pointer), bytes, use_card()));
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer) {
  auto entry = allocations.extract(reinterpret_cast<char*>(pointer));
  if (!entry) return as_driver(fault(cudaErrorInvalidValue, "a close of what is not open"));
  munmap(reinterpret_cast<void*>(pointer), entry.mapped().bytes);
  return CUDA_SUCCESS;
}

cudaError_t cudaMemsetAsync(void* pointer, int, size_t, cudaStream_t stream) {
  return enqueue(stream, {pointer});
}
}
