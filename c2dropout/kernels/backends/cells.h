// One time step of each kind of recurrent cell, for the GPU's numbers and the CPU's vectors alike.
//
// Whoever includes this has defined C2D_INLINE, and supplies `Lanes`, which stands for some adjacent hidden units of
// one sequence. It has their type V of reals R, a load and a store at an offset from a pointer, and two functions.
// Gates are in Caffe2's order: input, forget, output and candidate, or reset, update and candidate.
#pragma once

#include "jobs.h"

template <CellKind kKind, typename T, typename Lanes>
class CellStep {
  using V = typename Lanes::V;
  using R = typename Lanes::R;
  static constexpr bool kIsLstm = kKind == CellKind::kLstm;
  static constexpr bool kIsPlain = kKind == CellKind::kTanh || kKind == CellKind::kRelu;
  static constexpr int kGates = kIsLstm ? 4 : kIsPlain ? 1 : 3;

 public:
  C2D_INLINE CellStep(const Cell<T>& cell, u64 row, const Lanes& lanes)
      : cell_(cell),
        lanes_(lanes),
        row_(row),
        running_(!cell.lengths || cell.step < cell.lengths[row]),
        has_next_(cell.step + 1 < cell.steps) {}

  // Each pass loads all that it needs before its first store, which the compiler could not move a load across.
  C2D_INLINE void forward() const {
    const V next_factor = factor(has_next_ ? cell_.next_factors : nullptr);
    if (!running_) return stay(next_factor);
    if constexpr (kIsLstm) {
      const V i = Lanes::logistic(sum(0)), f = Lanes::logistic(sum(1) + R(cell_.forget_bias));
      const V o = Lanes::logistic(sum(2)), g = Lanes::squash(sum(3)), c = f * unit(cell_.c_before) + i * g;
      save(0, i), save(1, f), save(2, o), save(3, g);
      put(cell_.c, c), finish(o * Lanes::squash(c), next_factor);
    } else if constexpr (kKind == CellKind::kGruReset) {
      const V r = Lanes::logistic(sum(0));
      put(cell_.c, r * unit(cell_.h_before) * factor(cell_.factors)), save(0, r);
    } else if constexpr (kIsPlain) {
      const V total = sum(0);
      finish(kKind == CellKind::kTanh ? Lanes::squash(total) : total < R(0) ? V{} : total, next_factor);
    } else {
      const V before = unit(cell_.h_before), u = Lanes::logistic(sum(1));
      V n;
      if constexpr (kKind == CellKind::kLinearGru) {
        const V r = Lanes::logistic(sum(0)), projected = recurrent(2);
        n = Lanes::squash(gate(cell_.input, 2) + r * projected);
        put(cell_.c, projected), save(0, r);
      } else {
        n = Lanes::squash(sum(2));
      }
      save(1, u), save(2, n), finish(n + u * (before - n), next_factor);
    }
  }

  C2D_INLINE void backward() const {
    if constexpr (kKind == CellKind::kGruReset) {
      const V r = gate(cell_.gates, 0), dfed = unit(cell_.product) * factor(cell_.factors);
      const V dr = dfed * unit(cell_.h_before) * r * (R(1) - r), dh = unit(cell_.dh) + dfed * r;
      if (running_) put_gate(cell_.dgates, 0, dr), put(cell_.dh, dh);
      return;
    }
    V dh = arriving(cell_.dh, cell_.dh_above);
    if (has_next_) dh += unit(cell_.product) * factor(cell_.next_factors);
    const V dc = kIsLstm ? arriving(cell_.dc, cell_.dc_above) : V{};
    if (!running_) return pass_back(dh, dc);

    if constexpr (kIsLstm) {
      const V i = gate(cell_.gates, 0), f = gate(cell_.gates, 1), o = gate(cell_.gates, 2), g = gate(cell_.gates, 3);
      const V c_before = unit(cell_.c_before), squashed = Lanes::squash(unit(cell_.c));
      const V total = dc + dh * o * (R(1) - squashed * squashed);
      put_gate(cell_.dgates, 0, total * g * i * (R(1) - i));
      put_gate(cell_.dgates, 1, total * c_before * f * (R(1) - f));
      put_gate(cell_.dgates, 2, dh * squashed * o * (R(1) - o));
      put_gate(cell_.dgates, 3, total * i * (R(1) - g * g));
      put(cell_.dc, total * f), put(cell_.dh, V{});
    } else if constexpr (kIsPlain) {
      const V h = unit(cell_.h);
      put(cell_.dgates, kKind == CellKind::kTanh ? dh * (R(1) - h * h) : h <= R(0) ? V{} : dh), put(cell_.dh, V{});
    } else {
      const V u = gate(cell_.gates, 1), n = gate(cell_.gates, 2);
      const V du = dh * (unit(cell_.h_before) - n) * u * (R(1) - u), dn = dh * (R(1) - u) * (R(1) - n * n);
      V dr{};
      if constexpr (kKind == CellKind::kLinearGru) {
        const V r = gate(cell_.gates, 0);
        dr = dn * unit(cell_.c) * r * (R(1) - r);
        put_gate(cell_.dproduct, 0, dr), put_gate(cell_.dproduct, 1, du), put_gate(cell_.dproduct, 2, dn * r);
      }
      put_gate(cell_.dgates, 0, dr), put_gate(cell_.dgates, 1, du), put_gate(cell_.dgates, 2, dn);
      put(cell_.dh, dh * u);
    }
  }

 private:
  C2D_INLINE V unit(const T* from) const { return lanes_.load(from + row_ * cell_.width); }
  C2D_INLINE V gate(const T* from, int k) const { return lanes_.load(from + (row_ * kGates + k) * cell_.width); }
  C2D_INLINE V factor(const T* from) const { return from ? unit(from) : V{} + R(1); }
  C2D_INLINE void put(T* to, V value) const { lanes_.store(to + row_ * cell_.width, value); }
  C2D_INLINE void put_gate(T* to, int k, V value) const { lanes_.store(to + (row_ * kGates + k) * cell_.width, value); }

  C2D_INLINE V recurrent(int k) const { return gate(cell_.product, k) + lanes_.load(cell_.bias + k * cell_.width); }
  C2D_INLINE V sum(int k) const { return cell_.product ? gate(cell_.input, k) + recurrent(k) : gate(cell_.input, k); }
  C2D_INLINE void save(int k, V value) const {
    if (cell_.gates) put_gate(cell_.gates, k, value);
  }

  C2D_INLINE void finish(V h, V next_factor) const {
    put(cell_.h, h);
    if (cell_.next_fed && has_next_) put(cell_.next_fed, h * next_factor);
  }

  // A sequence that has ended reads none of its padding.
  C2D_INLINE void stay(V next_factor) const {
    if constexpr (kKind == CellKind::kGruReset) return put(cell_.c, V{});
    if constexpr (kIsLstm) put(cell_.c, cell_.drop_states ? V{} : unit(cell_.c_before));
    finish(cell_.drop_states ? V{} : unit(cell_.h_before), next_factor);
  }

  C2D_INLINE V arriving(const T* carried, const T* above) const {
    return (cell_.carries ? unit(carried) : V{}) + (above ? unit(above) : V{});
  }

  C2D_INLINE void pass_back(V dh, V dc) const {
    for (int k = 0; k < kGates; ++k) {
      put_gate(cell_.dgates, k, V{});
      if constexpr (kKind == CellKind::kLinearGru) put_gate(cell_.dproduct, k, V{});
    }
    put(cell_.dh, cell_.drop_states ? V{} : dh);
    if constexpr (kIsLstm) put(cell_.dc, cell_.drop_states ? V{} : dc);
  }

  const Cell<T>& cell_;
  const Lanes& lanes_;
  const u64 row_;
  const bool running_, has_next_;
};
