// The limits that keep size arithmetic within 64 bits. docs/rules.md lists them for users.
#pragma once

#include <cstdint>

namespace mmops {

// Plans number their keys in 32 bits.
constexpr int64_t kMaxKeys = INT32_MAX;

// The bytes that a shape may span, even if it is expanded or empty. 128 such sizes add up without overflow.
constexpr int64_t kMaxBytes = int64_t(1) << 55;

// The rows that one call may visit. Only expanded indices reach it, and they would take hours.
constexpr int64_t kMaxVisits = int64_t(1) << 40;

}  // namespace mmops
