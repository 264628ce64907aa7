name: cifar100
size: null
ood: [mnist, kmnist, svhn, cifar10, stl10, fashion_mnist]
