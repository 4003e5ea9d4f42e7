/* The native gate: gate.py's PythonGate, but a waiter spins for a moment before it sleeps.
 *
 * Waking a thread that sleeps costs more than a small collective does. A woken thread that finds
 * the GIL taken sleeps again, and so costs that twice. Spinning without the GIL avoids both.
 */

#include <Python.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

/* Times are in microseconds. */
enum {
    SPIN = 400,         /* for the gate to open */
    SPIN_FOR_GIL = 100, /* from then, or from the last time that the GIL changed hands at a gate */
    SLOW_YIELD = 1000,
    SHORTEST_REST = 10000,
    LONGEST_REST = 1000000,
    MISSES = 3, /* a thread that has spun in vain so often in a row ... */
    RETRY = 32, /* ... spins only at one wait in so many */
};

typedef struct {
    PyObject_HEAD
    PyThread_type_lock lock; /* held while the gate is shut */
    atomic_bool is_open;     /* so that only one of several openers releases it */
} Gate;

/* These are only hints. A wrong value costs time, and never a wake-up. */
static atomic_llong rest_until, rest; /* when waiters may spin again, and how long they rested */
static atomic_uint gil_turn;          /* odd while a thread that has passed a gate has the GIL */
static _Thread_local unsigned gate_misses, gil_misses; /* waits since spinning last helped */

static bool is_worth_a_try(unsigned misses) { return misses < MISSES || misses % RETRY == 0; }

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000LL + time.tv_nsec / 1000;
}

/* Let others have the core, and return whether the caller may spin on until `deadline`.
 *
 * Without yielding, waiters would keep the cores from the very threads that they wait for. But a
 * busy process that gets the core keeps it for milliseconds, where a sleeper would be woken at
 * once. So after a slow yield everybody rests from spinning, and longer each time that it recurs.
 */
static bool yield(long long deadline) {
    long long before = now();
    if (before >= deadline || before < rest_until) return false;
    sched_yield();
    long long after = now();
    if (after - before > SLOW_YIELD && after >= rest_until) {
        bool recurs = before < rest_until + SHORTEST_REST;
        rest = recurs ? Py_MIN(2 * rest, LONGEST_REST) : SHORTEST_REST;
        rest_until = after + rest;
    }
    return true;
}

static bool spin_until_open(Gate *gate) {
    long long deadline = now() + SPIN;
    while (!gate->is_open)
        if (!yield(deadline)) return false;
    return true;
}

/* Wait for the GIL to be let go at a gate. Where NumPy lets go of it, we hear nothing. */
static bool spin_for_gil(void) {
#ifndef Py_GIL_DISABLED
    unsigned turn = gil_turn;
    long long deadline = now() + SPIN_FOR_GIL;
    while (turn % 2 || !atomic_compare_exchange_strong(&gil_turn, &turn, turn + 1)) {
        if (!yield(deadline)) return false;
        if (turn != gil_turn) deadline = now() + SPIN_FOR_GIL;
        turn = gil_turn;
    }
#endif
    return true;
}

static void note_gil_free(void) { gil_turn = (gil_turn | 1) + 1; }

/* Pass the gate and shut it again. Return false after `timeout`, which is -1 for no limit. */
static bool pass(Gate *gate, long long timeout) {
    bool passed = gate->is_open && PyThread_acquire_lock(gate->lock, NOWAIT_LOCK);
    if (!passed && timeout != 0) {
        Py_BEGIN_ALLOW_THREADS
        note_gil_free();
        gate_misses = is_worth_a_try(gate_misses) && spin_until_open(gate) ? 0 : gate_misses + 1;
        /* A signal ends a wait that has a limit, so that its caller can run the handler. */
        passed = PyThread_acquire_lock_timed(gate->lock, timeout, timeout > 0) == PY_LOCK_ACQUIRED;
        if (passed) gil_misses = is_worth_a_try(gil_misses) && spin_for_gil() ? 0 : gil_misses + 1;
        Py_END_ALLOW_THREADS
        gil_turn |= 1;
    }
    /* An `open` since we took the lock is merged with the one that let us through. */
    if (passed) atomic_exchange(&gate->is_open, false);
    return passed;
}

static PyObject *gate_open(Gate *gate, PyObject *Py_UNUSED(nothing)) {
    if (!atomic_exchange(&gate->is_open, true)) PyThread_release_lock(gate->lock);
    Py_RETURN_NONE;
}

static PyObject *gate_park(Gate *gate, PyObject *Py_UNUSED(nothing)) {
    pass(gate, -1);
    Py_RETURN_NONE;
}

static PyObject *gate_try_for(Gate *gate, PyObject *argument) {
    double seconds = PyFloat_AsDouble(argument);
    if (PyErr_Occurred()) return NULL;
    double longest = (double)(PY_TIMEOUT_MAX / 2);
    return PyBool_FromLong(pass(gate, seconds > 0 ? Py_MIN(ceil(seconds * 1e6), longest) : 0));
}

static PyObject *gate_step_aside(PyObject *Py_UNUSED(none), PyObject *Py_UNUSED(nothing)) {
    note_gil_free();
    Py_RETURN_NONE;
}

static PyObject *gate_new(PyTypeObject *type, PyObject *Py_UNUSED(a), PyObject *Py_UNUSED(k)) {
    Gate *gate = (Gate *)type->tp_alloc(type, 0);
    if (gate == NULL) return NULL;
    gate->lock = PyThread_allocate_lock();
    if (gate->lock == NULL) {
        Py_DECREF(gate);
        return PyErr_NoMemory();
    }
    PyThread_acquire_lock(gate->lock, NOWAIT_LOCK);
    return (PyObject *)gate;
}

static void gate_dealloc(Gate *gate) {
    if (gate->lock != NULL) PyThread_free_lock(gate->lock);
    Py_TYPE(gate)->tp_free(gate);
}

static PyMethodDef gate_methods[] = {
    {"open", (PyCFunction)gate_open, METH_NOARGS, NULL},
    {"park", (PyCFunction)gate_park, METH_NOARGS, NULL},
    {"try_for", (PyCFunction)gate_try_for, METH_O, NULL},
    {"step_aside", gate_step_aside, METH_NOARGS | METH_STATIC, NULL},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject gate_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "device_thread._gate.NativeGate",
    .tp_basicsize = sizeof(Gate),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = gate_new,
    .tp_dealloc = (destructor)gate_dealloc,
    .tp_methods = gate_methods,
};

static int add_the_type(PyObject *module) { return PyModule_AddType(module, &gate_type); }

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, add_the_type},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_gate", .m_slots = slots};

PyMODINIT_FUNC PyInit__gate(void) { return PyModuleDef_Init(&module); }
