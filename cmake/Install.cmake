# The kernels for C++ users: find_package(logitcheck) gives logitcheck::cpu and, if built, logitcheck::cuda.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME cpp)
set(header_dir ${CMAKE_INSTALL_INCLUDEDIR}/logitcheck)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/logitcheck)

install(DIRECTORY kernels/common DESTINATION ${header_dir} FILES_MATCHING PATTERN *.h)
install(FILES kernels/cpu/backend.h kernels/cpu/isa.h kernels/cpu/simd.h DESTINATION ${header_dir}/cpu)
set_target_properties(logitcheck_cpu PROPERTIES EXPORT_NAME cpu)
install(TARGETS logitcheck_cpu EXPORT logitcheck INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${header_dir})

if(LOGITCHECK_WITH_CUDA)
  install(FILES kernels/cuda/backend.h DESTINATION ${header_dir}/cuda)
  set_target_properties(logitcheck_cuda PROPERTIES EXPORT_NAME cuda)
  install(TARGETS logitcheck_cuda EXPORT logitcheck)
endif()

install(EXPORT logitcheck NAMESPACE logitcheck:: FILE logitcheckConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(logitcheckConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/logitcheckConfigVersion.cmake DESTINATION ${package_dir})
