/* Open MPI's side: prints the seconds of one in-place all-reduce. Arguments: bytes, count. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int len = atoi(argv[1]) / 4, count = atoi(argv[2]);
    float *buffer = calloc(len, sizeof *buffer);
    double start = 0;
    /* The first half warms up. */
    for (int call = 0; call < 2 * count; call++) {
        if (call == count) {
            MPI_Barrier(MPI_COMM_WORLD);
            start = MPI_Wtime();
        }
        MPI_Allreduce(MPI_IN_PLACE, buffer, len, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    printf("answer %.9f\n", (MPI_Wtime() - start) / count);
    free(buffer);
    return MPI_Finalize();
}
