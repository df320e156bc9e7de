"""Uses two process pools in turn, and prints each one's size and result."""

from mpi4py.futures import MPIPoolExecutor

if __name__ == "__main__":
    for _ in range(2):
        with MPIPoolExecutor() as pool:
            print(pool.num_workers, sum(pool.map(abs, range(-10, 0))), flush=True)
