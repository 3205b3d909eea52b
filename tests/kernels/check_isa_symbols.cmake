# Fails if an object compiled for one instruction set defines a function that others could link to.
execute_process(COMMAND ${NM} --defined-only --extern-only --demangle ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
if(functions OR NOT symbols MATCHES "Simd")
  message(FATAL_ERROR "A SIMD object must export its table and no function:\n${symbols}")
endif()
