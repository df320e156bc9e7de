-- Flux reads this file for -o mpi=openmpi@5. Open MPI 5 boots only through PMIx.
--
-- The plugin that ../pmix.lua loads reads the mpi option itself, so that other spellings work too.
-- The pmi option shows the choice to other plugins, and keeps Flux's own PMI on as by default.

if shell.options.pmi == nil then
    shell.options.pmi = "simple,pmix"
end
