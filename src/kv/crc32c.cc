// RocksDB chooses its CRC when it is compiled, and no crate can give another its compiler flags. So build.rs compiles
// RocksDB's own source twice, under these two names, and the linker prefers the functions below to the library's.

#include <cstddef>
#include <cstdint>
#include <string>

#define DECLARE_CRC32C(name)                                            \
  namespace name::crc32c {                                              \
  uint32_t Extend(uint32_t crc, const char* data, size_t size);         \
  uint32_t Crc32cCombine(uint32_t first, uint32_t second, size_t size); \
  std::string IsFastCrc32Supported();                                   \
  }

DECLARE_CRC32C(portable)
DECLARE_CRC32C(hardware)

static bool has_instructions() { return __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul"); }

namespace rocksdb::crc32c {

uint32_t Extend(uint32_t crc, const char* data, size_t size) {
  return (has_instructions() ? hardware::crc32c::Extend : portable::crc32c::Extend)(crc, data, size);
}

uint32_t Crc32cCombine(uint32_t first, uint32_t second, size_t size) {
  return portable::crc32c::Crc32cCombine(first, second, size);
}

std::string IsFastCrc32Supported() {
  return has_instructions() ? hardware::crc32c::IsFastCrc32Supported() : portable::crc32c::IsFastCrc32Supported();
}

}  // namespace rocksdb::crc32c
