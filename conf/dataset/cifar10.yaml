name: cifar10
ood: [mnist, kmnist, svhn, cifar100, stl10, fashion_mnist]
