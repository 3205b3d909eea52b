// Post-dominators are the dominators of the reversed flow graph, found here by the iterative method of
// Cooper, Harvey and Kennedy. Paths that end in a trap never reach the root, so they delay no join.
#include <cstddef>
#include <utility>
#include <vector>

#include "ptx/program.h"

namespace ptx {
namespace {

constexpr int kUnknown = -1;

using Graph = std::vector<std::vector<int>>;

Graph successors_of(const std::vector<Instruction>& code) {
  const int end = static_cast<int>(code.size());
  Graph successors(code.size() + 1);
  for (int pc = 0; pc < end; ++pc) {
    const Flow flow = code[pc].form->flow;
    if (flow == Flow::kBranch) successors[pc].push_back(code[pc].target);
    if (flow == Flow::kExit) successors[pc].push_back(end);
    const bool leaves = flow == Flow::kBranch || flow == Flow::kExit || flow == Flow::kTrap;
    if (!leaves || code[pc].guard != kNoSlot) successors[pc].push_back(pc + 1);
  }
  return successors;
}

Graph reversed(const Graph& graph) {
  Graph result(graph.size());
  for (std::size_t from = 0; from < graph.size(); ++from) {
    for (const int to : graph[from]) result[to].push_back(static_cast<int>(from));
  }
  return result;
}

std::vector<int> postorder(const Graph& graph, int root) {
  std::vector<int> order;
  std::vector<bool> seen(graph.size());
  std::vector<std::pair<int, std::size_t>> stack = {{root, 0}};
  while (!stack.empty()) {
    auto& [node, edge] = stack.back();
    if (edge == graph[node].size()) {
      order.push_back(node);
      stack.pop_back();
    } else if (const int next = graph[node][edge++]; !seen[next]) {
      seen[next] = true;
      stack.emplace_back(next, 0);
    }
  }
  return order;
}

}  // namespace

void find_joins(std::vector<Instruction>& code) {
  const int end = static_cast<int>(code.size());
  const Graph successors = successors_of(code);
  const std::vector<int> order = postorder(reversed(successors), end);
  std::vector<std::size_t> rank(successors.size());
  for (std::size_t i = 0; i < order.size(); ++i) rank[order[i]] = i;

  std::vector<int> join(successors.size(), kUnknown);
  join[end] = end;
  const auto common_join = [&](int a, int b) {
    while (a != b) {
      int& earlier = rank[a] < rank[b] ? a : b;
      earlier = join[earlier];
    }
    return a;
  };
  for (bool changed = true; changed;) {
    changed = false;
    for (auto node = order.rbegin() + 1; node != order.rend(); ++node) {
      int common = kUnknown;
      for (const int next : successors[*node]) {
        if (join[next] != kUnknown) common = common == kUnknown ? next : common_join(common, next);
      }
      changed |= std::exchange(join[*node], common) != common;
    }
  }
  for (int pc = 0; pc < end; ++pc) code[pc].join = join[pc] == kUnknown ? end : join[pc];
}

}  // namespace ptx
