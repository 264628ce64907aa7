name: cifar10
size: null
ood: [mnist, kmnist, svhn, cifar100, stl10, fashion_mnist]
