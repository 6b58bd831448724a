// Moves tiles from global memory into shared memory, and results from registers back.
#pragma once

#include "problem.cuh"

constexpr int kChunk = 16, kLine = 128;  // Bytes.

extern __shared__ __align__(1024) char shared_memory[];

// A place in shared memory is an offset from its start. Some instructions need it as an address.
C2D_FUNCTION u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }

// Copies a chunk without waiting, or writes zeros and reads nothing.
C2D_FUNCTION void start_copy(u32 to, const void* from, bool exists) {
  asm volatile(
      "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(shared_address(to)),
      "l"(from), "r"(u32(exists)));
}

// A matrix in shared memory, in the layout that Hopper's products read: panels one line wide, with each row's chunks
// permuted by its number. No access to eight rows then meets a bank twice.
template <typename T, int kHeight, int kWidth>
struct Tile {
  using Type = T;
  static constexpr int kPerChunk = kChunk / sizeof(T), kPanel = kHeight * kLine, kPadded = rounded_up(kWidth, 16);
  static constexpr int kPanels = parts(kPadded * sizeof(T), kLine), kBytes = kSame<T, NoBias> ? 0 : kPanels * kPanel;

  u32 start;

  C2D_FUNCTION u32 end() const { return start + kBytes; }

  C2D_FUNCTION u32 chunk(u32 row, u32 index) const {
    return start + index / 8 * kPanel + row * kLine + (index % 8 ^ row % 8) * kChunk;
  }

  // What lies at (row + step, column + column_step). Constant steps cost little arithmetic. The first must be a
  // multiple of 8, and the second must have no bit in common with `column`.
  template <typename Result = T>
  C2D_FUNCTION Result at(u32 row, u32 column, u32 step = 0, u32 column_step = 0) const {
    const u32 bytes = column * sizeof(T), more = column_step * sizeof(T);
    const u32 own = bytes / kLine * kPanel + row * kLine + (bytes % kLine ^ row % 8 * kChunk);
    const u32 offset = (own ^ more % kLine) + more / kLine * kPanel + step * kLine;
    return *reinterpret_cast<const Result*>(shared_memory + start + offset);
  }

  // Every thread of the block takes part. What lies past `rows` or `columns` becomes zero.
  C2D_FUNCTION void load(const char* matrix, u32 stride, int first_row, int rows, int columns = kWidth) const {
    constexpr int kAtOnce = kThreads / 8;
    const int own_row = threadIdx.x / 8, own_chunk = threadIdx.x % 8;
    const char* own = matrix + u64(u32(own_row)) * stride + own_chunk * kChunk;
#pragma unroll
    for (int step = 0; step < kHeight; step += kAtOnce) {
      if (step + kAtOnce > kHeight && own_row + step >= kHeight) break;
      const char* from;  // Written in C++, the sum is taken apart, and its constant part is made again for each tile.
      asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(from) : "r"(first_row + step), "r"(stride), "l"(own));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int column = (8 * panel + own_chunk) * kPerChunk;
        const u32 to = chunk(own_row, own_chunk) + step * kLine + panel * kPanel;
        if (column < kPadded)
          start_copy(to, from + panel * kLine, own_row < rows - first_row - step && column < columns);
      }
    }
  }
};

// Hands kStages buffers round between loading and use. Every warp loads its part, kStages - 1 tiles before it needs
// them. The barriers are in memory, so that a warp can pass one that the others have yet to reach. The warps thus drift
// apart, and one's products run during another's exponentials.
class Pipeline {
 public:
  static constexpr int kBytes = 16 * kStages;

  C2D_FUNCTION explicit Pipeline(u32 place) : barriers_(shared_address(place)) {
    if (threadIdx.x == 0) {
#pragma unroll
      for (int i = 0; i < 2 * kStages; ++i) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barriers_ + 8 * i), "r"(kThreads) : "memory");
      }
    }
    __syncthreads();
  }

  // Calls load(stage) and use(stage, meanwhile) `count` times each. Copies that were started earlier arrive with the
  // first tile, and prepare() runs while that is on its way. `use` must call meanwhile() once, when it has started its
  // last product.
  template <typename Load, typename Prepare, typename Use>
  C2D_FUNCTION void run(int count, Load load, Prepare prepare, Use use) const {
    constexpr bool kLoadsLate = kStages > 2;  // With fewer, the tile would be needed at once.
    Turn loading{0, 1}, current{0, 0};
    const auto fill = [&] {
      load(loading.stage);
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barriers_ + 8 * loading.stage) : "memory");
      loading.advance();
    };
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) {
      if (i < count) fill();
    }
    prepare();
#pragma unroll 1
    for (int left = count; left > 0; --left, current.advance()) {
      const auto refill = [&](bool now) {
        if (now && left >= kStages) wait(barriers_ + 8 * (kStages + loading.stage), loading.phase), fill();
      };
      refill(!kLoadsLate);
      wait(barriers_ + 8 * current.stage, current.phase);
#if C2D_WARPGROUPS
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
      use(current.stage, [&] { refill(kLoadsLate); });
      // One lane could arrive for its warp, but that is no faster, and racecheck cannot follow it.
      const u32 emptied = barriers_ + 8 * (kStages + current.stage);
      asm volatile("{.reg .b64 s; mbarrier.arrive.shared.b64 s, [%0];}" ::"r"(emptied) : "memory");
    }
  }

 private:
  struct Turn {
    u32 stage, phase;

    C2D_FUNCTION void advance() {
      if (++stage == kStages) stage = 0, phase ^= 1;
    }
  };

  // A new barrier counts as having finished a phase 1.
  static C2D_FUNCTION void wait(u32 barrier, u32 phase) {
    asm volatile(
#if __CUDA_ARCH__ >= 900
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
#else
        "{.reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
#endif
        ::"r"(barrier),
        "r"(phase)
        : "memory");
  }

  u32 barriers_;  // One for each stage that says it is full, and then one that says it is empty.
};

template <typename T>
C2D_FUNCTION u32 rounded_pair(float left, float right) {
  u32 pair;
  if constexpr (kSame<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(right), "f"(left));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(right), "f"(left));
  }
  return pair;
}

// Writes a warp's values, each half times its factor, from row `first_row` and column `first_column` of a matrix that
// has so many rows and columns. If the columns are a multiple of 4, each row must start at a multiple of 8 bytes.
template <typename T, int kCount>
C2D_FUNCTION void store(const float (&values)[kCount], const float (&factors)[2], char* matrix, u32 stride,
                        int first_row, int rows, int first_column, int columns) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + upper_row() + 8 * half, room = row < rows ? columns - first_column : 0;
    T* to = reinterpret_cast<T*>(matrix + u64(u32(row)) * stride) + first_column;
    const auto value = [&](int i) { return values[i] * factors[half]; };
    if (columns % 4) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int column = left_column() + column_of(i);
        if (half_of(i) == half && column < room) narrow(value(i), to[column]);
      }
    } else if constexpr (kSame<T, float>) {
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) {
        const int column = left_column() + column_of(i);
        if (column < room) *reinterpret_cast<float2*>(to + column) = make_float2(value(i), value(i + 1));
      }
    } else {
      // Neighbours swap a pair, so that four threads fill a whole sector.
      const bool odd = lane() % 2;
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 8) {
        const u32 front = rounded_pair<T>(value(i), value(i + 1)), back = rounded_pair<T>(value(i + 4), value(i + 5));
        const u32 other = __shfl_xor_sync(kAllLanes, odd ? front : back, 1);
        const int column = column_of(i) + left_column() + (odd ? 6 : 0);
        if (column < room) *reinterpret_cast<uint2*>(to + column) = make_uint2(odd ? other : front, odd ? back : other);
      }
    }
  }
}
