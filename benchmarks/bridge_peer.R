# Rscript bridge_peer.R MODEL FOLDER TRACES: bridge each of FOLDER/draws-K.csv, and print log Z and seconds.
suppressMessages(library(bridgesampling))
arguments <- commandArgs(trailingOnly = TRUE)
read <- function(name) as.matrix(read.csv(file.path(arguments[2], name), header = FALSE))
data <- read("data.csv")
y <- data[, 1]
x <- data[, -1, drop = FALSE]

normal <- function(value, centre, scale) sum(dnorm(value, centre, scale, log = TRUE))
inverse_gamma <- function(value, a, b) a * log(b) - lgamma(a) - (a + 1) * log(value) - b / value

# Each model: the columns that are positive, and the log posterior. Columns are in PyMC's order.
models <- list(
  regression = list(1, function(p, data) {
    inverse_gamma(p[1], 2, 3) + normal(p[-1], 0, 2 * sqrt(p[1])) + normal(y, x %*% p[-1], sqrt(p[1]))
  }),
  pima = list(NULL, function(p, data) {
    normal(p, 0, 10) + sum(plogis((2 * y - 1) * (x %*% p), log.p = TRUE))
  }),
  eight_schools = list(2, function(p, data) {
    normal(p[1], 0, 5) + log(2 * dcauchy(p[2], 0, 5)) + normal(p[-(1:2)], 0, 1) +
      normal(y, p[1] + p[2] * p[-(1:2)], x)
  }),
  radon = list(c(2, 89), function(p, data) {
    alpha <- p[3:87]
    normal(p[c(1, 88)], 0, 10) + normal(p[c(2, 89)], 0, 1) + 2 * log(2) + normal(alpha, p[1], p[2]) +
      normal(y, alpha[x[, 2] + 1] + p[88] * x[, 1], p[89])
  })
)
model <- models[[arguments[1]]]

for (k in c(0, seq_len(as.integer(arguments[3])) - 1)) for (method in c("normal", "warp3")) {
  draws <- read(sprintf("draws-%d.csv", k))
  lb <- setNames(rep(-Inf, ncol(draws)), colnames(draws))
  ub <- -lb
  lb[model[[1]]] <- 0
  rows <- split(seq_len(nrow(draws)), rep(1:4, each = nrow(draws) / 4))
  chains <- coda::mcmc.list(lapply(rows, function(own) coda::mcmc(draws[own, ])))
  set.seed(k)
  seconds <- system.time(
    found <- bridge_sampler(chains, log_posterior = model[[2]], data = NULL, lb = lb, ub = ub,
                            method = method, silent = TRUE)
  )[["elapsed"]]
  cat(sprintf("%d,%s,%.10f,%.4f\n", k, method, found$logml, seconds))
}
