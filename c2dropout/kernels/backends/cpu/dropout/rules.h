// What a mask does to elements, sixteen at a time or singly. The shims must be included first.
#pragma once

#include "../job.h"
#include "../simd/lanes.h"

namespace c2dropout {
namespace {

template <typename T>
struct Scaler {
  using Element = T;
  Real<T> scale;

  explicit Scaler(const Draw& rule) : scale(rule.scale) {}
  C2D_INLINE void sixteen(const T* x, T* y, uint16_t bits) const { scale16(x, y, bits, scale); }
  C2D_INLINE void one(const T* x, T* y, bool kept) const { scale_one(x, y, kept, scale); }
};

template <typename T>
struct Shifter {
  using Element = T;
  Real<T> scales[2], shifts[2];  // For a dropped element, and for a kept one.

  explicit Shifter(const Draw& rule)
      : scales{0, Real<T>(rule.scale)}, shifts{Real<T>(rule.dropped_shift), Real<T>(rule.kept_shift)} {}

  C2D_INLINE void sixteen(const T* x, T* y, uint16_t bits) const {
    for (int i = 0; i < 16; i += kPack<T>) {
      const auto kept = lanes_of<T>(bits >> i);
      const Pack<T> values = load(x + i);
      store(y + i, values * (kept ? spread(scales[1]) : Pack<T>{}) + (kept ? spread(shifts[1]) : spread(shifts[0])));
    }
  }

  C2D_INLINE void one(const T* x, T* y, bool kept) const { narrow(widen(*x) * scales[kept] + shifts[kept], y); }
};

// Calls work(T{}) for the element type.
template <typename Work>
C2D_INLINE void with_element(DType dtype, const Work& work) {
  switch (dtype) {
    case DType::kFloat16: return work(Half{});
    case DType::kBFloat16: return work(BFloat{});
    case DType::kFloat32: return work(float{});
    case DType::kFloat64: return work(double{});
  }
}

// Calls work(masker) with the Scaler or Shifter for a job's rule.
template <typename Work>
C2D_INLINE void with_masker(DType dtype, const Job& job, const Work& work) {
  with_element(dtype, [&](auto element) {
    using T = decltype(element);
    job.shifted ? work(Shifter<T>(job.draw)) : work(Scaler<T>(job.draw));
  });
}

}  // namespace
}  // namespace c2dropout
