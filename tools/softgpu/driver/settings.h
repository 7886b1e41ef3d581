// What the environment says. README.md lists the settings.
#pragma once

#include <cstdlib>
#include <sstream>
#include <string>

#include "fault.h"

// Settings are read each time they are used, so that a process can change them as it runs.
inline std::string text_setting(const char* name) {
  const char* value = getenv(name);
  return value ? value : "";
}

inline bool switched_on(const char* name) {
  std::string value = text_setting(name);
  return !value.empty() && value != "0";
}

inline double number_setting(const char* name, double otherwise) {
  std::string text = text_setting(name);
  if (text.empty()) {
    return otherwise;
  }
  char* end;
  double value = strtod(text.c_str(), &end);
  if (*end || !(value >= 0)) {
    throw Fault{CUDA_ERROR_INVALID_VALUE, name + (" is " + text) + ", not a number from 0 up"};
  }
  return value;
}

// A row of boards.py, which environment.py passes on.
struct Board {
  std::string name;
  int sm;
  int multiprocessors;
  int megahertz;
  int shared_kib;
  int level2_kib;
  int driver_version;
  bool integrated;
};

inline Board read_board() {
  Board found;
  std::istringstream facts(text_setting("SOFTGPU_FACTS"));
  facts >> found.name >> found.sm >> found.multiprocessors >> found.megahertz;
  facts >> found.shared_kib >> found.level2_kib >> found.driver_version >> found.integrated;
  require(facts && found.name == text_setting("SOFTGPU"), CUDA_ERROR_NO_DEVICE,
          "SOFTGPU_FACTS does not describe the board that SOFTGPU names; "
          "start the program with `python -m tools.softgpu BOARD`");
  return found;
}

// Unlike the settings, the board is fixed for the life of the process.
inline const Board& board() {
  static const Board only = read_board();
  return only;
}
