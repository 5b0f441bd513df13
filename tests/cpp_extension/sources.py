"""Sources that use Python's C API, and so compile in a second where torch's headers take forty."""

MODULE = """#include <Python.h>
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
static PyObject* value(PyObject*, PyObject*) { return Py_BuildValue(%s); }
static PyMethodDef methods[] = {{"value", value, METH_NOARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "", nullptr, 0, methods};
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModuleDef_Init(&definition); }
"""


def module(values='"i", VALUE', before=""):
    """A module whose `value()` returns what Py_BuildValue makes of these arguments."""
    return f"{before}\n{MODULE % values}"
