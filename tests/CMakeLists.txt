find_package(GTest)
if(NOT GTest_FOUND)
  include(FetchContent)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.14.0)
  set(INSTALL_GTEST OFF)
  FetchContent_MakeAvailable(googletest)
endif()

if(LOGITCHECK_WITH_CUDA)
  add_subdirectory(ptx)
endif()
add_subdirectory(kernels)

# Built here only for clang-tidy. install_check.py builds and runs it against an installed copy.
file(CREATE_LINK ${LOGITCHECK_KERNELS_DIR} ${CMAKE_CURRENT_BINARY_DIR}/logitcheck SYMBOLIC)
add_executable(cpp_example EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/cpp/row_statistics.cpp)
target_include_directories(cpp_example PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(cpp_example PRIVATE logitcheck_cpu)
