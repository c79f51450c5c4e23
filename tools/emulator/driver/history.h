// Remembers who last wrote and read each byte of a stretch of memory.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

namespace emulator {

// An epoch above a thread index; 0 is nobody. Each block and each barrier starts a new epoch.
using Stamp = uint64_t;

struct Cell {
  Stamp write, read;
};

// One cell covers a 16-byte line until a narrower access splits it, so that the history of a
// tensor under wide accesses is no larger than the tensor.
class History {
 public:
  History() = default;
  History(uintptr_t begin, uintptr_t end)
      : first_line_(begin / kLineBytes),
        // calloc leaves the pages of lines that are never touched unmapped.
        lines_(static_cast<Cell*>(calloc(end / kLineBytes - first_line_ + 1, sizeof(Cell)))) {
    if (!lines_) throw std::bad_alloc();
  }

  // Visits the cells of an aligned access of 1, 2, 4, 8 or 16 bytes.
  template <class Visit>
  void for_each_cell(uintptr_t address, unsigned bytes, Visit visit) {
    Cell& line = lines_[address / kLineBytes - first_line_];
    if (!is_split(line) && bytes == kLineBytes) return visit(line);
    const unsigned shift = __builtin_ctz(bytes);
    if (shift < cell_shift(line)) split(line, shift);
    Cell* cell = &parts_[line.read + (address % kLineBytes >> cell_shift(line))];
    for (Cell* end = cell + (bytes >> cell_shift(line)); cell != end; ++cell) visit(*cell);
  }

 private:
  static constexpr unsigned kLineShift = 4, kLineBytes = 1 << kLineShift;
  // A split line holds this flag and log2 of its cells' bytes in `write`, their index in `read`.
  static constexpr Stamp kSplit = Stamp(1) << 63;

  static bool is_split(const Cell& line) { return line.write & kSplit; }
  static unsigned cell_shift(const Cell& line) {
    return is_split(line) ? unsigned(line.write) : kLineShift;
  }

  void split(Cell& line, unsigned shift) {
    const size_t first = parts_.size();
    for (unsigned byte = 0; byte < kLineBytes; byte += 1 << shift) {
      const Cell old = is_split(line) ? parts_[line.read + (byte >> cell_shift(line))] : line;
      parts_.push_back(old);
    }
    line = {kSplit | shift, first};
  }

  struct Free {
    void operator()(Cell* cells) const { free(cells); }
  };

  uintptr_t first_line_ = 0;
  std::unique_ptr<Cell[], Free> lines_;
  std::vector<Cell> parts_;
};

}  // namespace emulator
