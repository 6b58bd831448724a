// What we use of version 1 of DLPack's C interface. Its own header comes only with packages that bring a whole runtime.
#pragma once

#include <cstddef>
#include <cstdint>

namespace c2dropout::dlpack {

constexpr int32_t kCpu = 1, kCuda = 2;

// DLTensor. The shape and the strides belong to the tensor, and last until Python runs again.
struct View {
  char* data;
  int32_t device_kind, device_index, rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};
static_assert(sizeof(View) == 48 && offsetof(View, type_code) == 20 && offsetof(View, shape) == 24);

// DLPackExchangeAPI.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* others[3];
  int (*view)(void* tensor, View* filled);
  int (*current_stream)(int32_t device_kind, int32_t device_index, void** stream);
};
static_assert(sizeof(Exchange) == 56 && offsetof(Exchange, view) == 40);

}  // namespace c2dropout::dlpack
