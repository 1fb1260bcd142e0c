# A pretend training job: GIBIBYTES of a simulated GPU, and STEPS tenths of a second. It saves when asked to.
saved="checkpoint-$GPUYARD_JOB_ID" step=0
[ -e "$saved" ] && read -r step < "$saved"
trap 'echo "$step" > "$saved"; echo "saved at step $step"; exit' USR1
echo "on simulated GPU $CUDA_VISIBLE_DEVICES, from step $step"
echo "${CUDA_VISIBLE_DEVICES%%,*} $(($1 * 1024)) 30" > "$GPUYARD_DEMO_GPUS/$$"
while [ "$step" -lt "$2" ] && kill -0 "$GPUYARD_DEMO_PID"; do
    sleep 0.1 &
    wait
    step=$((step + 1))
done
