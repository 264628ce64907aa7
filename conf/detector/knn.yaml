name: knn
k: 50
