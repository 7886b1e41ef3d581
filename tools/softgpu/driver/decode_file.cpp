// Reads a PTX file that has one kernel: its header, its statements and its labels.
#include <fstream>
#include <regex>
#include <sstream>

#include "control.h"
#include "decode.h"

namespace {

// Without comments and line information, which are all that does not end with a semicolon.
std::string read_ptx(const std::string& path) {
  std::ifstream file(path);
  if (!file) {
    throw Fault{CUDA_ERROR_INVALID_IMAGE, "cannot read " + path};
  }
  std::string text;
  for (std::string line; std::getline(file, line);) {
    line = trimmed(line.substr(0, line.find("//")));
    if (!line.starts_with(".loc") && !line.starts_with(".file")) {
      text += line + "\n";
    }
  }
  return text;
}

std::string word_after(const std::string& header, const std::string& marker) {
  size_t found = header.find(marker);
  if (found == header.npos) {
    throw Fault{CUDA_ERROR_INVALID_PTX, "the kernel has no " + marker};
  }
  size_t start = found + marker.size();
  return header.substr(start, header.find_first_of("(, \t\n", start) - start);
}

void decode_header(Kernel& kernel, const std::string& header) {
  kernel.name = word_after(header, ".entry ");
  kernel.threads = std::stoi(word_after(header, ".reqntid "));
  kernel.sm = std::stoi(word_after(header, ".target sm_"));
  static const std::regex PARAMETER(R"(\.param \.\w(\d+) .*?(\w+_param_\d+))");
  std::sregex_iterator match(header.begin(), header.end(), PARAMETER);
  for (; match != std::sregex_iterator(); ++match) {
    int bits = std::stoi(match->str(1));
    kernel.parameters.push_back({slot_of(kernel, match->str(2)), bits / 8});
  }
}

// Inline PTX repeats its labels, each time in a scope of its own. A branch therefore goes to the
// latest label of its name, or else to the next.
class Labels {
 public:
  explicit Labels(Kernel& kernel) : code_(kernel.code) {}

  void define(const std::string& label) {
    positions_[label] = code_.size();
    for (int waiting : forward_branches_[label]) {
      code_[waiting].target = code_.size();
    }
    forward_branches_.erase(label);
  }

  void aim_last_branch() {
    const std::string& text = code_.back().text;
    std::string label = text.substr(text.find_last_of(" \t\n") + 1);
    if (positions_.contains(label)) {
      code_.back().target = positions_[label];
    } else {
      forward_branches_[label].push_back(code_.size() - 1);
    }
  }

 private:
  std::vector<Instruction>& code_;
  std::map<std::string, int> positions_;
  std::map<std::string, std::vector<int>> forward_branches_;
};

// Returns the statement that follows any braces and labels.
std::string take_labels(std::string text, Labels& labels) {
  while (true) {
    text = trimmed(text);
    size_t word_end = text.find_first_of(": \t.");
    if (text.starts_with('{') || text.starts_with('}')) {
      text.erase(0, 1);
    } else if (word_end != text.npos && text[word_end] == ':') {
      labels.define(text.substr(0, word_end));
      text.erase(0, word_end + 1);
    } else {
      return text;
    }
  }
}

void decode_body(Kernel& kernel, const std::string& body) {
  Labels labels(kernel);
  std::istringstream statements(body);
  for (std::string text; std::getline(statements, text, ';');) {
    text = take_labels(text, labels);
    bool is_declaration = text.starts_with('.');
    if (text.empty() || is_declaration) {
      continue;
    }
    decode_statement(kernel, text);
    if (kernel.code.back().execute == branch) {
      labels.aim_last_branch();
    }
  }
  decode_statement(kernel, "ret");  // PTX lets a kernel run off its end
}

}  // namespace

Kernel decode_file(const std::string& ptx_path) {
  std::string text = read_ptx(ptx_path);
  size_t body = text.find("\n{", text.find(".entry"));
  require(body != text.npos, CUDA_ERROR_INVALID_PTX, "the PTX has no kernel");
  Kernel kernel{.ptx_path = ptx_path};
  decode_header(kernel, text.substr(0, body));
  decode_body(kernel, text.substr(body, text.find(".section") - body));
  return kernel;
}
