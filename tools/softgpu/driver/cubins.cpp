// A cubin holds machine code only. Its PTX lies beside it in Triton's cache, under the same stem.
#include "cubins.h"

#include <elf.h>

#include <filesystem>
#include <fstream>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "decode.h"
#include "settings.h"

namespace {

namespace fs = std::filesystem;

// CUDA is not told an image's size. A cubin ends with one of its two tables of headers.
std::string_view whole_cubin(const void* image) {
  require(image && !memcmp(image, ELFMAG, SELFMAG), CUDA_ERROR_INVALID_IMAGE, "not a cubin");
  auto* header = static_cast<const Elf64_Ehdr*>(image);
  size_t segments_end = header->e_phoff + header->e_phnum * header->e_phentsize;
  size_t sections_end = header->e_shoff + header->e_shnum * header->e_shentsize;
  return {static_cast<const char*>(image), std::max(segments_end, sections_end)};
}

// A record of the section .nv.info.
struct CubinAttribute {
  static constexpr u8 HAS_PAYLOAD = 0x04;
  static constexpr u8 REGISTER_COUNT = 0x2F;  // its payload is a function's symbol, then the count

  u8 format;
  u8 kind;
  u16 payload_bytes;
};

int register_count(std::string_view cubin) {
  auto* header = reinterpret_cast<const Elf64_Ehdr*>(cubin.data());
  std::span sections(reinterpret_cast<const Elf64_Shdr*>(&cubin[header->e_shoff]), header->e_shnum);
  const char* names = &cubin[sections[header->e_shstrndx].sh_offset];
  for (const Elf64_Shdr& section : sections) {
    if (strcmp(names + section.sh_name, ".nv.info") != 0) {
      continue;
    }
    for (size_t at = section.sh_offset; at < section.sh_offset + section.sh_size;) {
      auto* attribute = reinterpret_cast<const CubinAttribute*>(&cubin[at]);
      at += sizeof(CubinAttribute);
      if (attribute->kind == CubinAttribute::REGISTER_COUNT) {
        return reinterpret_cast<const u32*>(&cubin[at])[1];
      }
      if (attribute->format == CubinAttribute::HAS_PAYLOAD) {
        at += attribute->payload_bytes;
      }
    }
  }
  throw Fault{CUDA_ERROR_INVALID_IMAGE, "the cubin does not give its number of registers"};
}

fs::path triton_cache_folder() {
  if (std::string folder = text_setting("TRITON_CACHE_DIR"); !folder.empty()) {
    return folder;
  }
  std::string home = text_setting("TRITON_HOME");
  return fs::path(home.empty() ? text_setting("HOME") : home) / ".triton" / "cache";
}

bool file_holds(const fs::path& path, std::string_view content) {
  std::string stored(content.size(), 0);
  return std::ifstream(path, std::ios::binary).read(stored.data(), stored.size()) &&
         stored == content;
}

// Triton gives each kernel a folder, and leaves it alone afterwards. So the search for a cubin that
// was compiled a moment ago need only open the folders that are new.
class CubinIndex {
 public:
  fs::path find(std::string_view cubin) {
    if (auto path = look_up(cubin)) {
      return *path;
    }
    add_new_folders();
    if (auto path = look_up(cubin)) {
      return *path;
    }
    *this = {};
    add_new_folders();
    if (auto path = look_up(cubin)) {
      return *path;
    }
    throw Fault{CUDA_ERROR_INVALID_IMAGE, "this cubin is not in Triton's cache, " +
                                              triton_cache_folder().string() +
                                              "; compile it again, so that its PTX is there"};
  }

 private:
  std::optional<fs::path> look_up(std::string_view cubin) const {
    auto [candidate, end] = by_size_.equal_range(cubin.size());
    for (; candidate != end; ++candidate) {
      if (file_holds(candidate->second, cubin)) {
        return candidate->second;
      }
    }
    return std::nullopt;
  }

  void add_new_folders() {
    std::error_code ignored;  // another process may be changing the cache
    for (const auto& folder : fs::directory_iterator(triton_cache_folder(), ignored)) {
      if (indexed_folders_.contains(folder.path())) {
        continue;
      }
      for (const auto& file : fs::directory_iterator(folder, ignored)) {
        if (!file.path().native().ends_with(".cubin")) {
          continue;
        }
        by_size_.emplace(file.file_size(ignored), file.path());
        indexed_folders_.insert(folder.path());
      }
    }
  }

  std::unordered_multimap<size_t, fs::path> by_size_;
  std::unordered_set<std::string> indexed_folders_;
};

}  // namespace

const Kernel& kernel_of_cubin(const void* image) {
  static CubinIndex index;
  static std::map<std::string, Kernel, std::less<>> decoded;
  std::string_view cubin = whole_cubin(image);
  if (auto found = decoded.find(cubin); found != decoded.end()) {
    return found->second;
  }
  Kernel kernel = decode_file(index.find(cubin).replace_extension(".ptx"));
  kernel.hardware_registers = register_count(cubin);
  return decoded.emplace(cubin, std::move(kernel)).first->second;
}
