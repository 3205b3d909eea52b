// A tile is the run of columns that a block holds in registers; each thread has a few vectors of it.
// Which thread has which column never depends on the row's address, or rounding would.
// Columns outside the row read as -inf. Arrays are indexed by unrolled loops only, to stay in registers.
#pragma once

#include <type_traits>

#include "cuda/formats.cuh"

namespace logitcheck::cuda {

constexpr int kVectorBytes = 16;
constexpr int kVectorWords = 4;

LC_DEVICE int misalignment(const void* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % kVectorBytes);
}

// All of a row's columns if whole vectors can be loaded from its start, else none.
LC_DEVICE int32_t plain_columns(const Row& row) {
  return row.stride == 1 && misalignment(row.data) == 0 ? row.columns : 0;
}

// The usual matrix is bfloat16 without a stride or floors, or absent. In a kernel's instance for it, the
// tests for any other fold away.
template <class Byte>
bool is_usual(const BasicMatrix<Byte>& matrix) {
  return !matrix.data || (matrix.dtype == DType::kBFloat16 && matrix.column_stride == 1 && !matrix.floors);
}

template <bool kUsual, class Byte>
LC_DEVICE BasicRow<Byte> row_of(const BasicMatrix<Byte>& matrix, int32_t index) {
  if constexpr (!kUsual) return matrix.row(index);
  constexpr DType kDType = DType::kBFloat16;
  return {matrix.data + matrix.layout.offset(index) * element_bytes(kDType), kDType, matrix.columns, 1};
}

LC_DEVICE void unpack_vector(const uint4 vector, uint32_t* words) {
  words[0] = vector.x;
  words[1] = vector.y;
  words[2] = vector.z;
  words[3] = vector.w;
}

LC_DEVICE void load_vector(const char* aligned, uint32_t* words) {
  unpack_vector(__ldg(reinterpret_cast<const uint4*>(aligned)), words);
}

// Vectors a block apart. Their offsets are part of the instructions, as they would not be with __ldg.
template <int kCount>
LC_DEVICE void load_spaced(const char* aligned, uint32_t* words) {
  if constexpr (kCount > 1) load_spaced<kCount - 1>(aligned, words);
  uint32_t* to = words + (kCount - 1) * kVectorWords;
  asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4+%5];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(aligned), "n"((kCount - 1) * kThreads * kVectorBytes));
}

// The 16 bytes that start `shift` bytes into two neighbouring vectors.
LC_DEVICE void load_straddling(const char* aligned, int shift, uint32_t* words) {
  uint32_t both[2 * kVectorWords];
  load_vector(aligned, both);
  load_vector(aligned + kVectorBytes, both + kVectorWords);
#pragma unroll
  for (int i = 0; i < 6; ++i) both[i] = shift & 8 ? both[i + 2] : both[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) both[i] = shift & 4 ? both[i + 1] : both[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(both[i], both[i + 1], 8 * shift);
}

// One vector, at any alignment and stride, reading nothing outside the row.
template <int kPerWord>
LC_DEVICE void load_anywhere(const Row& row, int32_t column, uint32_t masked_word, uint32_t* words) {
  constexpr int kColumns = kVectorWords * kPerWord;
  constexpr int kBytes = kVectorBytes / kColumns;
  const char* address = row.data + int64_t{column} * kBytes;
  const int shift = misalignment(address);
  const int margin = shift == 0 ? 0 : kColumns;
  if (row.stride == 1 && column >= margin && column + kColumns + margin <= row.columns) {
    if (shift == 0) return load_vector(address, words);
    return load_straddling(address - shift, shift, words);
  }
#pragma unroll
  for (int i = 0; i < kVectorWords; ++i) words[i] = masked_word;
  if (column >= row.columns) return;
    // Each column is shifted in at the top, so that this rare loop needs no unrolling and few registers.
#pragma unroll 1
  for (const int32_t end = column + kColumns; column < end; ++column) {
    uint32_t bits = masked_word;
    if (column >= 0 && column < row.columns) {
      using Element = std::conditional_t<kPerWord == 1, uint32_t, uint16_t>;
      bits = __ldg(reinterpret_cast<const Element*>(row.data) + column * row.stride);
    }
#pragma unroll
    for (int i = 0; i < kVectorWords; ++i) {
      words[i] = __funnelshift_rc(words[i], i + 1 < kVectorWords ? words[i + 1] : bits, 8 * kBytes);
    }
  }
}

// This thread's vectors of the tile at `start`: groups of kRun neighbouring vectors, a block apart.
template <int kPerWord, int kGroups, int kRun>
LC_DEVICE void load_tile(const Row& row, int32_t start, uint32_t masked_word, uint32_t* words) {
  constexpr int kColumns = kVectorWords * kPerWord;
  constexpr int kTileColumns = kThreads * kGroups * kRun * kColumns;
  const int32_t first = opaque(start + thread_index() * kRun * kColumns);
  const char* address = row.data + int64_t{first} * (kVectorBytes / kColumns);
  const int shift = misalignment(address);
  const auto for_each_vector = [&](auto load) {
#pragma unroll
    for (int i = 0; i < kGroups * kRun; ++i)
      load(i / kRun * kThreads * kRun + i % kRun, words + i * kVectorWords);
  };
  // The first two cases have no branch between loads, so that all of them are in flight together.
  if (row.stride == 1 && shift == 0 && start >= 0 && start + kTileColumns <= row.columns) {
    for_each_vector([&](int vector, uint32_t* to) { load_vector(address + vector * kVectorBytes, to); });
  } else if (row.stride == 1 && start >= kColumns && start + kTileColumns + kColumns <= row.columns) {
    for_each_vector([&](int vector, uint32_t* to) {
      load_straddling(address - shift + vector * kVectorBytes, shift, to);
    });
  } else {
    for_each_vector([&](int vector, uint32_t* to) {
      load_anywhere<kPerWord>(row, first + vector * kColumns, masked_word, to);
    });
  }
}

// Asks for kColumns columns to be brought to L2. Unlike a load, this holds no registers while it waits.
template <int kColumns>
LC_DEVICE void prefetch(const Row& row, int32_t start, int32_t end) {
  constexpr int kColumnsPerThread = kColumns / kThreads;
  const int32_t column = start + thread_index() * kColumnsPerThread;
  if (row.stride != 1 || static_cast<uint32_t>(column) >= static_cast<uint32_t>(end)) return;
  const uint64_t offset = uint64_t{static_cast<uint32_t>(column)} * element_bytes(row.dtype);
  asm volatile("prefetch.global.L2 [%0];" ::"l"(row.data + offset));
}

template <int kGroups, int kGroupColumns>
struct TileShape {
  static constexpr int kSize = kGroups * kGroupColumns;
  static constexpr int kColumns = kThreads * kSize;

  // The column of this thread's i-th value. It rises with i.
  static LC_DEVICE int32_t column(int32_t start, int i) {
    return start + (i / kGroupColumns * kThreads + thread_index()) * kGroupColumns + i % kGroupColumns;
  }
};

// words[index] for an index known only at run time, as a tree of selects.
template <int kCount, class T>
LC_DEVICE T choose(const T* values, int index) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    const T low = choose<kCount / 2>(values, index);
    const T high = choose<kCount / 2>(values + kCount / 2, index);
    return index & (kCount / 2) ? high : low;
  }
}

// The arithmetic takes a thread's values this many at a time.
constexpr int kGroupSize = 8;
using Group = float[kGroupSize];

LC_DEVICE void cap_group(Group& x, const Softcap& softcap) {
  float reach = 0;
#pragma unroll
  for (const float value : x) reach = fmaxf(reach, fabsf(value));
  with_flag(softcap.is_small(reach), [&](auto is_small) {
#pragma unroll
    for (float& value : x) value = is_small.value ? softcap.of_small(value) : softcap.of_any(value);
  });
}

// Keeps columns as they are in memory, which halves the registers for 16-bit formats.
template <class Format, int kVectors>
class PackedTile : public TileShape<kVectors, kVectorWords * Format::kPerWord> {
 public:
  using OneVector = PackedTile<Format, 1>;
  using WordFormat = Format;
  static constexpr bool kIsPacked = true;
  static constexpr bool kIsCapped = false;

  // With the dtype as a constant, which frees a register.
  static LC_DEVICE Row row_at(const char* data, const Matrix& matrix, int32_t /*index*/) {
    return {data, Format::kDType, matrix.columns, matrix.column_stride};
  }

  LC_DEVICE void load(const Row& row, int32_t start) {
    load_tile<Format::kPerWord, kVectors, 1>(row, start, Format::kMaskedWord, words_);
  }

  // For a whole tile of a row that is aligned and has no stride.
  LC_DEVICE void load_plain(const char* row, int32_t start) {
    const char* address =
        row + static_cast<uint32_t>(PackedTile::column(start, 0)) * uint64_t{element_bytes(Format::kDType)};
    load_spaced<kVectors>(address, words_);
  }

  // The last vectors wait in shared memory for their turn, which frees their registers.
  template <int kParked>
  LC_DEVICE void park(uint4 (&parked)[kParked][kThreads]) const {
#pragma unroll
    for (int i = 0; i < kParked; ++i) {
      const uint32_t* from = words_ + (kVectors - kParked + i) * kVectorWords;
      parked[i][thread_index()] = {from[0], from[1], from[2], from[3]};
    }
    asm volatile("" ::: "memory");  // or the compiler would keep them anyway
  }

  template <int kParked>
  LC_DEVICE void resume(const uint4 (&parked)[kParked][kThreads], int vector) {
    const int place = vector - (kVectors - kParked);
    if (place >= 0) unpack_vector(parked[place][thread_index()], words_ + vector * kVectorWords);
  }

  // A copy whose unpacking the compiler cannot move out of a rare branch.
  LC_DEVICE PackedTile hidden() const {
    PackedTile copy;
#pragma unroll
    for (int i = 0; i < kWords; ++i) copy.words_[i] = opaque(words_[i]);
    return copy;
  }

  // Launchers pick a PackedTile only for its own format, without a softcap or floors.
  LC_DEVICE void decode(const Row& /*row*/) {}

  // Returns the capped max. Afterwards the values are read with read_group().
  LC_DEVICE float cap(const Transform& /*transform*/, float raw_max) { return raw_max; }
  LC_DEVICE bool is_surely_finite() const { return false; }
  LC_DEVICE void read_group(int first, Group& x) const {
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) x[i] = (*this)[first + i];
  }

  LC_DEVICE float operator[](int i) const {
    return Format::unpack(words_[i / Format::kPerWord], i % Format::kPerWord);
  }

  LC_DEVICE float at_run_time(int i) const {
    return Format::unpack(choose<kWords>(words_, i / Format::kPerWord), i % Format::kPerWord);
  }

  // Never NaN.
  LC_DEVICE float max() const {
    uint32_t best = Format::kMaskedWord;
#pragma unroll
    for (int i = 0; i < kWords; ++i) best = Format::max(best, words_[i]);
    return fmaxf(Format::unpack(best, 0), Format::unpack(best, 1));
  }

 protected:
  static constexpr int kWords = kVectors * kVectorWords;
  uint32_t words_[kWords];
};

// Stays packed under a softcap, by capping each group as it is read.
template <class Format, int kVectors>
class CappedTile : public PackedTile<Format, kVectors> {
  using Packed = PackedTile<Format, kVectors>;

 public:
  static constexpr bool kIsCapped = true;

  LC_DEVICE float cap(const Transform& transform, float raw_max) {
    softcap_ = &transform.softcap();
    uint32_t least = Packed::words_[0];
#pragma unroll
    for (int i = 1; i < Packed::kWords; ++i) least = Format::min(least, Packed::words_[i]);
    const float min = fminf(Format::unpack(least, 0), Format::unpack(least, 1));
    is_small_ = softcap_->is_small(fmaxf(raw_max, -min));
    // Rounding may put another column an ulp above this, which does the sums no harm.
    return is_small_ ? softcap_->of_small(raw_max) : softcap_->of_any(raw_max);
  }

  // One flag then serves both, and one branch.
  LC_DEVICE void agree_with(CappedTile& other) { is_small_ = other.is_small_ = is_small_ & other.is_small_; }

  LC_DEVICE bool is_surely_finite() const { return is_small_; }

  LC_DEVICE void read_group(int first, Group& x) const {
    Packed::read_group(first, x);
    if (!is_small_) return cap_group(x, *softcap_);
#pragma unroll
    for (float& value : x) value = softcap_->of_small(value);
  }

 private:
  const Softcap* softcap_;
  bool is_small_;
};

// Takes any format, chosen at run time, in groups of 8 columns. One kernel then serves them all.
template <int kGroups>
class FloatTile : public TileShape<kGroups, 8> {
 public:
  using TileShape<kGroups, 8>::kSize;
  using TileShape<kGroups, 8>::column;
  using OneVector = FloatTile<1>;
  static constexpr bool kIsPacked = false;
  static constexpr bool kIsCapped = false;

  static LC_DEVICE Row row_at(const char* data, const Matrix& matrix, int32_t index) {
    return {data, matrix.dtype, matrix.columns, matrix.column_stride, matrix.floor(index)};
  }

  // decode() must follow. It is a step of its own so that two tiles' loads can overlap.
  LC_DEVICE void load(const Row& row, int32_t start) {
    if (row.dtype == DType::kFloat32) {
      load_tile<1, kGroups, 2>(row, start, Float32::kMaskedWord, words_);
    } else {
      const bool is_bfloat = row.dtype == DType::kBFloat16;
      load_tile<2, kGroups, 1>(row, start, is_bfloat ? BFloat16::kMaskedWord : Float16::kMaskedWord, words_);
    }
  }

  // This and store_plain() are for a whole tile of a bfloat16 row that is aligned and has no stride.
  LC_DEVICE void load_plain(const char* row, int32_t start) {
    load_spaced<kGroups>(row + plain_offset(start), words_);
  }

  LC_DEVICE void store_plain(char* row, int32_t start) const {
    auto* vectors = reinterpret_cast<uint4*>(row + plain_offset(start));
#pragma unroll
    for (int group = 0; group < kGroups; ++group) vectors[group * kThreads] = pack_group<BFloat16>(8 * group);
  }

  LC_DEVICE const FloatTile& hidden() const { return *this; }

  LC_DEVICE void decode(const Row& row) {
    if (row.dtype == DType::kBFloat16) widen<BFloat16>();
    if (row.dtype == DType::kFloat16) widen<Float16>();
    if (!row.has_floor()) return;
#pragma unroll
    for (int i = 0; i < kSize; ++i) set(i, kept((*this)[i], row.floor));
  }

  LC_DEVICE void cap(const Transform& transform) {
    if (!transform.is_capped()) return;
#pragma unroll
    for (int first = 0; first < kSize; first += kGroupSize) {
      Group x;
      read_group(first, x);
      cap_group(x, transform.softcap());
#pragma unroll
      for (int i = 0; i < kGroupSize; ++i) set(first + i, x[i]);
    }
  }

  LC_DEVICE float cap(const Transform& transform, float raw_max) {
    cap(transform);
    return transform.is_capped() ? max() : raw_max;
  }

  LC_DEVICE bool is_surely_finite() const { return false; }
  LC_DEVICE void read_group(int first, Group& x) const {
#pragma unroll
    for (int i = 0; i < kGroupSize; ++i) x[i] = (*this)[first + i];
  }

  LC_DEVICE float operator[](int i) const { return __uint_as_float(words_[i]); }
  LC_DEVICE float at_run_time(int i) const { return __uint_as_float(choose<kSize>(words_, i)); }
  LC_DEVICE void set(int i, float value) { words_[i] = __float_as_uint(value); }

  // Never NaN.
  LC_DEVICE float max() const {
    float best = -kInfinity;
#pragma unroll
    for (int i = 0; i < kSize; ++i) best = fmaxf(best, (*this)[i]);
    return best;
  }

  LC_DEVICE void store(const OutputRow& row, int32_t start) const {
#pragma unroll
    for (int i = 0; i < kSize; i += 8) store_group(row, column(start, i), i);
  }

 private:
  static LC_DEVICE uint32_t plain_offset(int32_t start) {
    return 2 * static_cast<uint32_t>(column(start, 0));
  }

  template <class Format>
  LC_DEVICE void widen() {
#pragma unroll
    for (int i = kSize - 1; i >= 0; --i) set(i, Format::unpack(words_[i / 2], i % 2));
  }

  LC_DEVICE void store_group(const OutputRow& row, int32_t first, int i) const {
    const FloatTile& x = *this;
    char* address = row.data + int64_t{first} * element_bytes(row.dtype);
    auto* vectors = reinterpret_cast<uint4*>(address);
    if (row.stride != 1 || first < 0 || first + 8 > row.columns || misalignment(address) != 0) {
      if (first >= row.columns) return;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (first + j >= 0 && first + j < row.columns) write_column(row, first + j, x[i + j]);
      }
    } else if (row.dtype == DType::kFloat32) {
      vectors[0] = {words_[i], words_[i + 1], words_[i + 2], words_[i + 3]};
      vectors[1] = {words_[i + 4], words_[i + 5], words_[i + 6], words_[i + 7]};
    } else if (row.dtype == DType::kBFloat16) {
      vectors[0] = pack_group<BFloat16>(i);
    } else {
      vectors[0] = pack_group<Float16>(i);
    }
  }

  template <class Format>
  LC_DEVICE uint4 pack_group(int i) const {
    const FloatTile& x = *this;
    return {Format::pack(x[i], x[i + 1]), Format::pack(x[i + 2], x[i + 3]), Format::pack(x[i + 4], x[i + 5]),
            Format::pack(x[i + 6], x[i + 7])};
  }

  uint32_t words_[kSize] = {};
};

template <class Tile>
LC_DEVICE int count_above(const Tile& tile, float value) {
  int count = 0;
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) count += tile[i] > value;
  return count;
}

}  // namespace logitcheck::cuda
