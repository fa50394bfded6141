// Writes the rows of docs/support.md from the kernel table, or with --check fails if they are
// stale. A kernel that this build has no code for keeps the row that it has. --check-cpu suits a
// build for some GPUs only: of a GPU kernel it asks no more than that it has a row.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "api/dispatch/kernel_table.hpp"
#include "support_row.hpp"

namespace rapt::tools {
namespace {

enum class Task : uint8_t { write, check, check_cpu };

std::string make_row(const core::Kernel& kernel, const std::string& old_rows, Task task) {
  const std::string start = std::string("| `") + kernel.name + "` | ";
  const bool is_wanted = task != Task::check_cpu || kernel.device == core::DeviceKind::cpu;
  // A kernel that asks a library, which answers only on a GPU, has its row written by hand.
  if (is_wanted && kernel.is_installed == nullptr) {
    if (const Row row(kernel); row.is_built()) return start + row.cells() + " |\n";
  }
  const size_t first = old_rows.find(start);
  if (first == std::string::npos) return start + "Missing: run `make support-table` |\n";
  return old_rows.substr(first, old_rows.find('\n', first) + 1 - first);
}

int update(const std::string& path, Task task) {
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  std::string page = text.str();
  const std::string rule = "---|\n";
  const size_t rule_at = page.find(rule);
  const size_t end = page.find("\n\n", rule_at);
  if (end == std::string::npos) throw std::runtime_error(path + " has no table to fill");
  const size_t first = rule_at + rule.size();
  const std::string old_rows = page.substr(first, end + 1 - first);

  std::string rows;
  for (const core::Kernel& kernel : api::kernel_table()) {
    // It only launches two of the others.
    if (std::string_view(kernel.name) != "mixed_step") rows += make_row(kernel, old_rows, task);
  }
  if (rows == old_rows) return 0;
  if (task != Task::write) {
    std::cerr << path << " is stale; `make support-table` rewrites it. It should have:\n" << rows;
    return 1;
  }
  const std::string draft = path + ".new";
  if (!(std::ofstream(draft) << page.replace(first, old_rows.size(), rows) << std::flush))
    throw std::runtime_error("cannot write " + draft);
  std::filesystem::rename(draft, path);
  return 0;
}

}  // namespace
}  // namespace rapt::tools

int main(int argc, char** argv) {
  using rapt::tools::Task;
  using rapt::tools::update;
  try {
    const std::string_view flag = argc == 3 ? argv[2] : "";
    if (argc == 2) return update(argv[1], Task::write);
    if (flag == "--check") return update(argv[1], Task::check);
    if (flag == "--check-cpu") return update(argv[1], Task::check_cpu);
    throw std::runtime_error("usage: support_table PAGE [--check | --check-cpu]");
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
