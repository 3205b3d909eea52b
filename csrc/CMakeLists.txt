find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Asked of the packages themselves, because conda's layout differs from the wheels'.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
  "import pybind11; from torch.utils import cpp_extension as torch
print(';'.join([pybind11.get_include(), *torch.include_paths()]), ';'.join(torch.library_paths()), sep='\\n')"
  OUTPUT_VARIABLE paths
  COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "([^\n]+)\n([^\n]+)\n$" paths "${paths}")
set(include_dirs ${CMAKE_MATCH_1})
set(library_dirs ${CMAKE_MATCH_2})

# Everything but the devices, which the tests replace.
add_library(logitcheck_bindings OBJECT call.cpp columnwise.cpp difference.cpp lists.cpp losses.cpp module.cpp
  quantized.cpp reductions.cpp)
target_include_directories(logitcheck_bindings PUBLIC .)
target_include_directories(logitcheck_bindings SYSTEM PUBLIC ${include_dirs})
target_compile_options(logitcheck_bindings PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
# torch's headers put __FILE__ in their messages, which would leave this machine's paths in a wheel.
foreach(directory IN LISTS include_dirs PROJECT_SOURCE_DIR)
  target_compile_options(logitcheck_bindings PUBLIC -ffile-prefix-map=${directory}=.)
endforeach()
target_compile_definitions(logitcheck_bindings
  PUBLIC TORCH_TARGET_VERSION=0x020a000000000000
  PRIVATE LOGITCHECK_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
# A bare -L leaves no path of the build machine in the module; importing torch loads these first.
list(TRANSFORM library_dirs PREPEND -L)
target_link_libraries(logitcheck_bindings PUBLIC logitcheck_cpu Python::Module ${library_dirs} torch_cpu)
if(LOGITCHECK_WITH_CUDA)
  target_compile_definitions(logitcheck_bindings PUBLIC
    LOGITCHECK_CUDA_ARCHS="${LOGITCHECK_CUDA_ARCHS}" LOGITCHECK_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
endif()

Python_add_library(_C MODULE WITH_SOABI device.cpp)
target_link_libraries(_C PRIVATE logitcheck_bindings)
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
if(LOGITCHECK_WITH_CUDA)
  # libtorch brings in libtorch_cuda where there is one, which resolves the weak stream lookup.
  target_link_libraries(_C PRIVATE logitcheck_cuda CUDA::cudart_static
    -Wl,--push-state,--no-as-needed torch -Wl,--pop-state -Wl,--exclude-libs,ALL)
endif()
install(TARGETS _C DESTINATION . COMPONENT python)
