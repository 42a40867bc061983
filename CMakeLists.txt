cmake_minimum_required(VERSION 3.18)
project(tensorfold LANGUAGES CXX)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
add_subdirectory(kernels)

nanobind_add_module(_kernels NB_SUPPRESS_WARNINGS kernels/bindings.cpp kernels/ops/bindings.cpp kernels/transport/bindings.cpp)
target_link_libraries(_kernels PRIVATE kernels)
install(TARGETS _kernels LIBRARY DESTINATION tensorfold)

# With these and its Python files, an installed copy can build itself on another host.
install(DIRECTORY kernels DESTINATION tensorfold/_source)
install(FILES CMakeLists.txt LICENSE README.md pyproject.toml DESTINATION tensorfold/_source)
