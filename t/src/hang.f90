! Each rank receives first.
module ocean
    use mpi
contains
    subroutine swap_halo (rank)
        integer :: rank, cell, error
        call MPI_Recv (cell, 1, MPI_INTEGER, 1 - rank, 9, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error) ! at:fortran
    end subroutine
end module

program model
    use ocean
    integer :: rank, error
    call MPI_Init (error)
    call MPI_Comm_rank (MPI_COMM_WORLD, rank, error)
    call swap_halo (rank)
    call MPI_Finalize (error)
end program
