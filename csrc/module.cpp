// logitcheck._C. Loading it registers the operators; it also tells how it was built.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/filter.h"
#include "current_isa.h"

namespace logitcheck::bindings {
namespace {

std::vector<std::string> available_isa_names() {
  std::vector<std::string> names;
  for (const cpu::Isa& isa : cpu::available_isas()) names.push_back(isa.name);
  return names;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("available_cpu_isas", available_isa_names);
  module.def("cpu_isa", [] { return current_isa().load()->name; });
  module.def("set_cpu_isa", [](const std::string& name) { current_isa() = &cpu::isa_named(name); });
  module.attr("COMPILER") = LOGITCHECK_COMPILER;
  module.attr("RECORD_WORDS") = kWordsOf<Record>;
  module.attr("PAIR_RECORD_WORDS") = kWordsOf<PairRecord>;
  module.attr("SEARCH_WORDS") = kWordsOf<FloorSearch>;
  module.attr("BINS") = kBins;
  module.attr("MOST_RANGES") = kMostRanges;
  module.attr("SMALLEST_PARAMETER") = kSmallestParameter;
  module.attr("LARGEST_PARAMETER") = kLargestParameter;
#ifdef LOGITCHECK_CUDA_ARCHS
  module.attr("CUDA_ARCHS") = LOGITCHECK_CUDA_ARCHS;
  module.attr("CUDA_VERSION") = LOGITCHECK_CUDA_VERSION;
#else
  module.attr("CUDA_ARCHS") = "";
  module.attr("CUDA_VERSION") = pybind11::none();
#endif
}

}  // namespace logitcheck::bindings
