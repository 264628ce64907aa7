name: mnist
size: null
ood: [kmnist, fashion_mnist]
