# The toolchain of `make wheel`: conda-forge's GCC, whose sysroot is glibc 2.28.
set(CMAKE_C_COMPILER $ENV{RAPT_TOOLCHAIN_PREFIX}gcc)
set(CMAKE_CXX_COMPILER $ENV{RAPT_TOOLCHAIN_PREFIX}g++)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})

# Such systems have no libstdc++ for C++20. Each library holds its own, and exports none of it.
foreach(kind SHARED MODULE EXE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-static-libstdc++ -Wl,--exclude-libs,ALL")
endforeach()

# Debian keeps a part of Python's headers there, outside the sysroot.
if(EXISTS /etc/debian_version)
  set(CMAKE_CXX_FLAGS_INIT "-idirafter /usr/include")
endif()

# An installed GoogleTest is built for this machine's glibc.
set(CMAKE_DISABLE_FIND_PACKAGE_GTest ON)
