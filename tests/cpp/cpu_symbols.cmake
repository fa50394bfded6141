# Fails if an object built with AVX flags defines a function whose name does not hold its
# instruction set: the linker could give that copy to code that runs on any CPU.
list(FILTER OBJECTS INCLUDE REGEX "builds/avx")
if(NOT OBJECTS)
  message(FATAL_ERROR "no AVX objects were given")
endif()
foreach(object ${OBJECTS})
  execute_process(COMMAND ${NM} --defined-only ${object} OUTPUT_VARIABLE symbols
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL " [TW] _Z[^\n]*" shared "${symbols}")
  list(FILTER shared EXCLUDE REGEX "Avx")
  if(shared)
    message(FATAL_ERROR "${object} shares ${shared}")
  endif()
endforeach()
