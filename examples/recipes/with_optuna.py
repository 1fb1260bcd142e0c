"""An Optuna study whose trials are jobs. The study stays in this process, so it needs no database."""

import gpuyard
import optuna


def train(lr: float) -> float:
    weight = 1.0
    for _ in range(10):
        weight -= lr * 2 * weight
    return weight**2


if __name__ == "__main__":
    study = optuna.create_study()
    with gpuyard.Executor(mem="auto") as executor:

        def objective(trial: optuna.Trial) -> float:
            return executor.submit(train, trial.suggest_float("lr", 1e-3, 0.5, log=True)).result()

        study.optimize(objective, n_trials=12, n_jobs=4, catch=[gpuyard.JobFailed])
    print(f"best lr {study.best_params['lr']} with loss {study.best_value}")
