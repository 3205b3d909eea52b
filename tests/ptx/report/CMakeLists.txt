get_filename_component(toolkit_programs ${CMAKE_CUDA_COMPILER} DIRECTORY)
find_program(PTXAS ptxas HINTS ${toolkit_programs} REQUIRED)

add_library(ptx_report STATIC report.cpp resources.cpp)
target_link_libraries(ptx_report PUBLIC ptx_executor)
target_compile_definitions(ptx_report INTERFACE PTXAS_PATH="${PTXAS}")

add_executable(kernel_report calls.cpp inputs.cpp main.cpp)
set_target_properties(kernel_report PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_link_libraries(kernel_report PRIVATE logitcheck_cuda ptx_report)
add_custom_target(kernel-report COMMAND kernel_report USES_TERMINAL)

add_executor_test(kernel_report_test report_test.cu)
target_link_libraries(kernel_report_test PRIVATE ptx_report GTest::gmock)
