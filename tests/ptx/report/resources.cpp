#include "ptx/report/resources.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <regex>
#include <stdexcept>

#include "ptx/executor.h"
#include "ptx/registry.h"

namespace ptx::report {
namespace {

std::string shell_word(const std::string& text) {
  return "'" + std::regex_replace(text, std::regex("'"), R"('\'')") + "'";
}

std::string verbose_log(const std::string& ptxas, std::string_view text) {
  std::string path = std::filesystem::temp_directory_path() / "kernel-report-XXXXXX";
  const int descriptor = mkstemp(path.data());
  if (descriptor < 0) throw std::runtime_error("cannot create " + path);
  close(descriptor);
  std::ofstream(path) << text;
  const std::string command =
      shell_word(ptxas) + " -arch=sm_90 -v -o /dev/null " + shell_word(path) + " 2>&1";
  std::string log;
  FILE* pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor): both words are quoted.
  for (int c = 0; pipe != nullptr && (c = std::fgetc(pipe)) != EOF;) log += static_cast<char>(c);
  const bool succeeded = pipe != nullptr && pclose(pipe) == 0;
  std::filesystem::remove(path);
  if (!succeeded) throw std::runtime_error("ptxas failed: " + log);
  return log;
}

// The sum of the numbers that precede `unit`. Called functions add lines of their own to a kernel's part.
int total(const std::string& part, const std::string& unit, bool may_be_absent = false) {
  const std::regex pattern("(\\d+) " + unit);
  std::sregex_iterator match(part.begin(), part.end(), pattern);
  const std::sregex_iterator end;
  if (match == end && !may_be_absent) throw std::runtime_error("ptxas did not report " + unit + ": " + part);
  int sum = 0;
  for (; match != end; ++match) sum += std::stoi((*match)[1]);
  return sum;
}

}  // namespace

// Each quarter of an SM has 16384 registers, and a thread gets them eight at a time.
int Resources::resident_threads() const {
  const int warps_per_quarter = 16384 / ((registers + 7) / 8 * 8 * kWarpSize);
  return std::min(2048, 4 * warps_per_quarter * kWarpSize);
}

std::map<std::string, Resources> assemble_linked_kernels(const std::string& ptxas) {
  const std::string heading = "Compiling entry function '";
  std::map<std::string, Resources> kernels;
  for (const std::string_view text : linked_ptx()) {
    const std::string log = verbose_log(ptxas, text);
    for (std::size_t next = log.find(heading); next != std::string::npos;) {
      const std::size_t begin = next + heading.size();
      next = log.find(heading, begin);
      const std::string part = log.substr(begin, next - begin);
      kernels[demangle(part.substr(0, part.find('\'')))] = {
          total(part, "registers"), total(part, "bytes smem", /*may_be_absent=*/true),
          total(part, "bytes stack frame"), total(part, "bytes spill stores")};
    }
  }
  return kernels;
}

}  // namespace ptx::report
