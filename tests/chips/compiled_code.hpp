// What the compiler left of the kernels.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <vector>

#include "this_build.hpp"

namespace rapt::chips {

inline std::vector<std::filesystem::path> kernel_objects() {
  std::vector<std::filesystem::path> objects;
  std::istringstream lines(RAPT_KERNEL_OBJECTS);
  for (std::string line; std::getline(lines, line);) objects.emplace_back(line);
  return objects;
}

inline std::string read_file(const std::filesystem::path& path) {
  std::ostringstream text;
  if (!(text << std::ifstream(path, std::ios::binary).rdbuf()))
    throw std::runtime_error("cannot read " + path.string());
  return text.str();
}

// The pieces of `text` that follow each `separator`.
inline std::vector<std::string> pieces_after(const std::string& text,
                                             const std::string& separator) {
  std::vector<std::string> pieces;
  for (size_t at = text.find(separator); at != std::string::npos;) {
    const size_t first = at + separator.size();
    at = text.find(separator, first);
    pieces.push_back(text.substr(first, at - first));
  }
  return pieces;
}

struct Resources {
  std::string source;
  int registers = 0;
  int spilled_bytes = 0;
  int static_shared_bytes = 0;
};

// By mangled name, from the reports that ptxas gave as it assembled them.
inline std::map<std::string, Resources> resources_on(int architecture) {
  std::map<std::string, Resources> kernels;
  for (const std::filesystem::path& object : kernel_objects()) {
    const std::string report = read_file(object.string() + ".ptxas");
    for (const std::string& entry : pieces_after(report, "Compiling entry function '")) {
      if (std::stoi(pieces_after(entry, "' for 'sm_").at(0)) != architecture) continue;
      const auto number_before = [&entry](const char* words) {
        const size_t end = entry.find(words);
        return end == std::string::npos ? 0 : std::stoi(entry.substr(entry.rfind(' ', end - 1)));
      };
      kernels[entry.substr(0, entry.find('\''))] = {object, number_before(" registers"),
                                                    number_before(" bytes spill stores"),
                                                    number_before(" bytes smem")};
    }
  }
  return kernels;
}

}  // namespace rapt::chips
