name: mnist
ood: [kmnist, fashion_mnist]
