file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(rapt_api OBJECT ${sources})
target_link_libraries(rapt_api PUBLIC rapt_options)
