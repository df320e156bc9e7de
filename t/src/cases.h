/* A test program is a set of cases, of which its first argument picks one. */
#ifndef CASES_H
#define CASES_H

#define _GNU_SOURCE
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REQUIRE(condition) require (condition, #condition, __FILE__, __LINE__)

/* Defines a case. `args` are the arguments after its name. */
#define CASE(name) \
    static void case_##name (char **args); \
    __attribute__ ((constructor)) static void add_##name (void) { add_case (#name, case_##name); } \
    static void case_##name (__attribute__ ((unused)) char **args)

extern char *program;

void add_case (const char *name, void (*run) (char **));
void require (bool holds, const char *text, const char *file, int line);
void sleep_ms (int milliseconds);
double now_ms (void);

/* Waits, for a minute at most, until the test script or another rank has made this file. */
void await_file (const char *path);
void create_file (const char *path);

/* Waits to be killed, for a minute at most. */
void linger (void);

/* Writes the time to this file, for the test script to measure from. */
void stamp (const char *path);

#endif
