// A Paddle device whose memory is the host's, and which counts copies and synchronisations.
// It has no kernels: Paddle runs each operation on the CPU, with copies around it.
// Like a GPU it can run out of memory, and once `trapped` is set, every copy fails.
#include <cstdlib>
#include <cstring>

#include "paddle/phi/backends/device_ext.h"

extern "C" {
long copies_to_host = 0, bytes_to_host = 0, copies_to_device = 0, synchronisations = 0;
long memory_used = 0, memory_peak = 0, memory_limit = 1L << 40, trapped = 0;
}

namespace {
C_Status Copy(void* to, const void* from, size_t size) {
  if (!trapped) memcpy(to, from, size);
  return trapped ? C_FAILED : C_SUCCESS;
}
C_Status ToHost(C_Device, void* to, const void* from, size_t size) {
  ++copies_to_host;
  bytes_to_host += size;
  return Copy(to, from, size);
}
C_Status ToDevice(C_Device, void* to, const void* from, size_t size) {
  ++copies_to_device;
  return Copy(to, from, size);
}
C_Status Allocate(C_Device, void** memory, size_t size) {
  const bool fits = static_cast<long>(size) <= memory_limit - memory_used;
  *memory = fits ? aligned_alloc(64, (size / 64 + 1) * 64) : nullptr;
  if (!*memory) return C_FAILED;
  memory_used += size;
  if (memory_used > memory_peak) memory_peak = memory_used;
  return C_SUCCESS;
}
C_Status Release(C_Device, void* memory, size_t size) {
  memory_used -= size;
  free(memory);
  return C_SUCCESS;
}
template <typename... Ignored>
C_Status Succeed(Ignored...) {
  return C_SUCCESS;
}
template <typename... Ignored>
C_Status Synchronise(Ignored...) {
  ++synchronisations;
  return C_SUCCESS;
}
}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("counting");
  params->sub_device_type = const_cast<char*>("host");
  C_DeviceInterface* device = params->interface;
  memset(device, 0, sizeof(*device));
  device->size = sizeof(*device);
  device->set_device = Succeed;
  device->get_device = [](C_Device current) { return current->id = 0, C_SUCCESS; };
  // Not null, or Paddle makes every copy a blocking one.
  device->create_stream = [](C_Device, C_Stream* stream) {
    return *stream = reinterpret_cast<C_Stream>(1), C_SUCCESS;
  };
  device->destroy_stream = Succeed;
  device->create_event = Succeed;
  device->record_event = device->stream_wait_event = Succeed;
  device->destroy_event = Succeed;
  device->synchronize_device = Synchronise;
  device->synchronize_stream = Synchronise;
  device->synchronize_event = Synchronise;
  device->device_memory_allocate = device->host_memory_allocate = Allocate;
  device->device_memory_deallocate = device->host_memory_deallocate = Release;
  device->memory_copy_d2h = ToHost;
  device->memory_copy_h2d = ToDevice;
  device->memory_copy_d2d = [](C_Device, void* to, const void* from, size_t size) {
    return Copy(to, from, size);
  };
  device->async_memory_copy_d2h = [](C_Device d, C_Stream, void* to, const void* from, size_t n) {
    return ToHost(d, to, from, n);
  };
  device->async_memory_copy_h2d = [](C_Device d, C_Stream, void* to, const void* from, size_t n) {
    return ToDevice(d, to, from, n);
  };
  device->async_memory_copy_d2d = [](C_Device, C_Stream, void* to, const void* from, size_t n) {
    return Copy(to, from, n);
  };
  device->get_device_count = [](size_t* count) { return *count = 1, C_SUCCESS; };
  device->get_device_list = [](size_t* ids) { return *ids = 0, C_SUCCESS; };
  device->device_memory_stats = [](C_Device, size_t* total, size_t* unused) {
    return *total = *unused = size_t{1} << 32, C_SUCCESS;
  };
  device->device_min_chunk_size = [](C_Device, size_t* size) { return *size = 64, C_SUCCESS; };
}
