"""Loading a user's classes and functions, and following their edits.

To see how a name becomes a class, start with `PluginKind`. The other modules keep one promise: a
result is never stale after an edit to a plug-in, to a module that it imports, or to a file that it
reads. That takes three things, which `sources` offers to the rest of kuaisim:

1. A result's id holds a digest of the plug-in's code. `user_modules` reads the code that is in
   files, and `interactive` the code that is in a notebook.
2. The process runs the code that was digested. Python imports a module only once, so `reloading`
   runs an edited one again.
3. A result is stored with digests of the files that its plug-ins read. These are known only after
   the work, so they cannot be in the id. `data_files` records them.
"""
