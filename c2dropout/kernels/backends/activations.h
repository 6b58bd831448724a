// The activations and their derivatives, for the GPU's numbers and the CPU's packs alike. V is one of those, of R's.
// Whoever includes this has defined C2D_INLINE, and these for each V: power_of_two, reciprocal, magnitude,
// multiply_add, positive_part (which keeps a NaN) and constant<V>, and for doubles complementary_error.
#pragma once

// In the order of ACTIVATIONS in jobs.py.
enum class Activation : int { kNone, kRelu, kGelu, kGeluTanh, kSilu, kCount };

// An activation is v * gate(v). `change` is the gate's derivative, which costs nothing unless it is used.
template <typename V>
struct Gate {
  V value, change;
};

template <typename R, typename V>
C2D_INLINE Gate<V> logistic_gate(V minus_log2_odds, V odds_slope) {
  const V value = reciprocal(R(1) + power_of_two(minus_log2_odds));
  return {value, value * (R(1) - value) * odds_slope};
}

template <typename R, typename V>
C2D_INLINE Gate<V> normal_gate(V v) {
  constexpr double kPeak = 0.3989422804014327;  // 1 / sqrt(2 pi)
  const V bell = power_of_two(v * v * R(-0.7213475204444817));
  if constexpr (sizeof(R) == 8) {
    return {R(0.5) * complementary_error(v * R(-0.7071067811865476)), bell * R(kPeak)};
  } else {
    // Abramowitz and Stegun, 26.2.17. It is within 7.5e-8, which is about what float32 loses in 1 + erf.
    const V t = reciprocal(multiply_add(magnitude(v), constant<V>(0.2316419), constant<V>(1)));
    V series = multiply_add(t, constant<V>(1.330274429 * kPeak), constant<V>(-1.821255978 * kPeak));
    series = multiply_add(t, series, constant<V>(1.781477937 * kPeak));
    series = multiply_add(t, series, constant<V>(-0.356563782 * kPeak));
    series = multiply_add(t, series, constant<V>(0.319381530 * kPeak));
    const V tail = series * t * bell;
    return {v < R(0) ? tail : R(1) - tail, bell * R(kPeak)};
  }
}

template <Activation kActivation, typename R, typename V>
C2D_INLINE Gate<V> gate(V v) {
  constexpr double kMinusLog2E = -1.4426950408889634;
  if constexpr (kActivation == Activation::kGelu) {
    return normal_gate<R>(v);
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    // (1 + tanh z) / 2 is the logistic function of 2 z.
    constexpr double kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;
    const V square = v * v;
    const V factor = multiply_add(square, constant<V>(kCubic * kMinusLog2E), constant<V>(kLinear * kMinusLog2E));
    return logistic_gate<R>(v * factor, multiply_add(square, constant<V>(3 * kCubic), constant<V>(kLinear)));
  } else {
    static_assert(kActivation == Activation::kSilu, "this activation has no gate yet");
    return logistic_gate<R>(v * R(kMinusLog2E), constant<V>(1));
  }
}

template <Activation kActivation, typename R, typename V>
C2D_INLINE V activate(V v) {
  if constexpr (kActivation == Activation::kNone) {
    return v;
  } else if constexpr (kActivation == Activation::kRelu) {
    return positive_part(v);
  } else {
    return v * gate<kActivation, R>(v).value;
  }
}

// For the gated activations. ReLU's derivative is part of its saved mask.
template <Activation kActivation, typename R, typename V>
C2D_INLINE V slope(V v) {
  const Gate<V> at = gate<kActivation, R>(v);
  return multiply_add(v, at.change, at.value);
}
