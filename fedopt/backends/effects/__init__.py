"""The side effects of users' code, and the state that it reads.

Tracing, forking and reusing a module for several clients are right only while that state stands still.
`snapshot` finds and compares it, `calls` sees what reaches outside the process, and `storage` keeps it.
"""
