find_package(Threads REQUIRED)

file(GLOB plain_sources CONFIGURE_DEPENDS *.cpp)
add_library(rapt_cpu OBJECT ${plain_sources})
target_link_libraries(rapt_cpu PUBLIC rapt_options Threads::Threads)

# The pool's threads outlive every call, so their code must never be unloaded.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(rapt_cpu INTERFACE "LINKER:-z,nodelete")
endif()
