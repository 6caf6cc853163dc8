// A map from tokens to numbers. A token of up to 8 bytes, which most are, lies whole in its slot,
// so a lookup reads one cache line and follows no pointer.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace tx::text {

class TokenTable {
 public:
  // Tokens must be readable for 8 bytes past their end.
  const int64_t* find(std::string_view token) const {
    const Slot& slot = slots_[place_of(token)];
    return slot.size == kEmpty ? nullptr : &slot.value;
  }

  // A new token starts at 0.
  int64_t& operator[](std::string_view token) {
    size_t place = place_of(token);
    if (slots_[place].size == kEmpty) {
      if (++count_ > slots_.size() / 2) grow(), place = place_of(token);
      slots_[place] = {head_of(token), token.size(), bytes_.size() - 8, 0};
      bytes_.insert(bytes_.size() - 8, token);
    }
    return slots_[place].value;
  }

  template <class Body>
  void for_each(Body body) const {
    for (const Slot& slot : slots_) {
      if (slot.size != kEmpty) body(token_of(slot), slot.value);
    }
  }

 private:
  static_assert(std::endian::native == std::endian::little);
  static constexpr size_t kEmpty = -1;

  struct alignas(32) Slot {
    uint64_t head = 0;
    size_t size = kEmpty, start = 0;
    int64_t value = 0;
  };

  static uint64_t head_of(std::string_view token) {
    uint64_t head;
    std::memcpy(&head, token.data(), 8);
    return token.size() >= 8 ? head : head & ((uint64_t{1} << 8 * token.size()) - 1);
  }

  std::string_view token_of(const Slot& slot) const {
    return {bytes_.data() + slot.start, slot.size};
  }

  size_t place_of(std::string_view token) const {
    const uint64_t head = head_of(token);
    const bool is_long = token.size() > 8;
    uint64_t hash = (is_long ? std::hash<std::string_view>{}(token) : head) * 0x9E3779B97F4A7C15;
    hash = (hash ^ hash >> 32) * 0xBF58476D1CE4E5B9;
    for (size_t place = hash >> shift_;; place = (place + 1) & (slots_.size() - 1)) {
      const Slot& slot = slots_[place];
      const bool same =
          slot.head == head && slot.size == token.size() && (!is_long || token_of(slot) == token);
      if (same || slot.size == kEmpty) return place;
    }
  }

  void grow() {
    std::vector<Slot> old(2 * slots_.size());
    old.swap(slots_), --shift_;
    for (const Slot& slot : old) {
      if (slot.size != kEmpty) slots_[place_of(token_of(slot))] = slot;
    }
  }

  std::vector<Slot> slots_{16};
  int shift_ = 60;
  size_t count_ = 0;
  std::string bytes_ = std::string(8, ' ');  // all tokens, then room to read past the last
};

}  // namespace tx::text
