cmake_minimum_required(VERSION 3.25)
project(row_statistics LANGUAGES CXX)

find_package(logitcheck 0.1 REQUIRED)
add_executable(row_statistics row_statistics.cpp)
target_link_libraries(row_statistics PRIVATE logitcheck::cpu)
