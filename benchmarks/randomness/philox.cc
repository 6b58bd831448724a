// The mask stream with ROUNDS rounds, for the battery to reject. The product's kernels offer no number but ten.
#include <algorithm>
#include <cstdint>

namespace {

struct Block {
  uint32_t words[4];

  uint32_t half(int element) const { return words[element / 2] >> element % 2 * 16 & 0xFFFF; }
};

inline Block philox(uint64_t seed, uint64_t counter, uint64_t block) {
  uint32_t a = counter, b = counter >> 32, c = block, d = block >> 32;
#pragma GCC unroll 10
  for (uint32_t round = 0; round < ROUNDS; ++round) {
    const uint64_t first = uint64_t{a} * 0xD2511F53, second = uint64_t{c} * 0xCD9E8D57;
    a = uint32_t(second >> 32) ^ b ^ (uint32_t(seed) + round * 0x9E3779B9);
    c = uint32_t(first >> 32) ^ d ^ (uint32_t(seed >> 32) + round * 0xBB67AE85);
    b = second, d = first;
  }
  return {{a, b, c, d}};
}

}  // namespace

extern "C" void draw(uint64_t seed, uint64_t counter, uint64_t first, uint64_t threshold, uint64_t bytes,
                     uint8_t* mask) {
  constexpr uint64_t kBatch = 256;
  const uint32_t high = threshold >> 16, low = threshold & 0xFFFF;
  for (uint64_t at = 0; at < bytes; at += kBatch) {
    // The compiler vectorises this loop, so ties wait for the next.
    uint32_t kept[kBatch], tied[kBatch];
    for (uint64_t i = 0; i < kBatch; ++i) {
      const Block block = philox(seed, counter, first + at + i);
      uint32_t above = 0, level = 0;
#pragma GCC unroll 8
      for (int element = 0; element < 8; ++element) {
        above |= uint32_t{block.half(element) > high} << element;
        level |= uint32_t{block.half(element) == high} << element;
      }
      kept[i] = above, tied[i] = level;
    }
    for (uint64_t i = 0; i < std::min(kBatch, bytes - at); ++i) {
      if (tied[i]) {
        const Block block = philox(seed, counter + 1, first + at + i);
        for (int element = 0; element < 8; ++element) kept[i] |= tied[i] & (block.half(element) >= low) << element;
      }
      mask[at + i] = kept[i];
    }
  }
}
